"""The `config` block of the `docker` driver."""

from typing import Literal

from msgspec import field

from steppe.model.record import Record


class RegistryAuth(Record, frozen=True):
    username: str = ""
    password: str = ""
    email: str = ""
    server_address: str = ""

    def __repr__(self) -> str:
        return f"RegistryAuth(username={self.username!r}, server_address={self.server_address!r})"


class Logging(Record, frozen=True):
    """`driver` is another name for `type`."""

    type: str = ""
    driver: str = ""
    config: dict[str, str] = field(default_factory=dict)


class HealthChecks(Record, frozen=True):
    disable: bool = False


class DockerDevice(Record, frozen=True):
    """An empty `container_path` means the host's path."""

    host_path: str
    container_path: str = ""
    cgroup_permissions: str = "rwm"


class BindOptions(Record, frozen=True):
    propagation: str = ""


class VolumeDriver(Record, frozen=True):
    name: str = ""
    options: dict[str, str] = field(default_factory=dict)


class VolumeOptions(Record, frozen=True):
    no_copy: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    driver_config: VolumeDriver | None = None


class TmpfsOptions(Record, frozen=True):
    """`size` is in bytes."""

    size: int = 0
    mode: int = 0


class DockerMount(Record, frozen=True):
    type: Literal["volume", "bind", "tmpfs"] = "volume"
    target: str = ""
    source: str = ""
    readonly: bool = False
    bind_options: BindOptions | None = None
    volume_options: VolumeOptions | None = None
    tmpfs_options: TmpfsOptions | None = None


class DockerConfig(Record, frozen=True):
    """`mount` and `mounts` are two spellings, and both apply. `memory_hard_limit` is in MB, and `shm_size` in bytes."""

    image: str
    load: str = ""
    force_pull: bool = False
    image_pull_timeout_ns: int | None = None
    auth: RegistryAuth | None = None
    auth_soft_fail: bool = False

    entrypoint: tuple[str, ...] = ()
    command: str = ""
    args: tuple[str, ...] = ()
    work_dir: str = ""
    init: bool = False
    interactive: bool = False
    tty: bool = False
    runtime: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    logging: Logging | None = None
    healthchecks: HealthChecks | None = None

    network_mode: str = ""
    network_aliases: tuple[str, ...] = ()
    hostname: str = ""
    ports: tuple[str, ...] = ()
    port_map: dict[str, int] = field(default_factory=dict)
    ipv4_address: str = ""
    ipv6_address: str = ""
    mac_address: str = ""
    advertise_ipv6_address: bool = False
    dns_servers: tuple[str, ...] = ()
    dns_search_domains: tuple[str, ...] = ()
    dns_options: tuple[str, ...] = ()
    extra_hosts: tuple[str, ...] = ()

    volumes: tuple[str, ...] = ()
    volume_driver: str = ""
    mount: tuple[DockerMount, ...] = ()
    mounts: tuple[DockerMount, ...] = ()
    devices: tuple[DockerDevice, ...] = ()
    readonly_rootfs: bool = False
    storage_opt: dict[str, str] = field(default_factory=dict)

    privileged: bool = False
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()
    group_add: tuple[str, ...] = ()
    security_opt: tuple[str, ...] = ()
    ipc_mode: str = ""
    pid_mode: str = ""
    uts_mode: str = ""
    userns_mode: str = ""
    cgroupns: str = ""
    sysctl: dict[str, str] = field(default_factory=dict)

    cpu_hard_limit: bool = False
    cpu_cfs_period: int = 100_000
    cpuset_cpus: str = ""
    memory_hard_limit: int = 0
    oom_score_adj: int = 0
    pids_limit: int = 0
    shm_size: int = 0
    ulimit: dict[str, str] = field(default_factory=dict)

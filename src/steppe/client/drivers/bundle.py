"""The OCI description from which runc starts an `exec` task."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steppe.client.drivers import capabilities, names
from steppe.client.drivers.base import Device, Mount, Propagation, TaskLaunch
from steppe.client.drivers.cgroups import Cgroup, core_list, cpu_shares
from steppe.client.drivers.paths import folder_beneath, make_mount_point, own_program, parts_beneath
from steppe.client.drivers.settings import ExecSettings
from steppe.client.drivers.users import User
from steppe.client.supervisor.programs import SYSTEM_PATH
from steppe.errors import Invalid
from steppe.specs.drivers.process import ExecConfig

Json = dict[str, Any]

DEFAULT_CHROOT = ("/bin", "/etc", "/lib", "/lib32", "/lib64", "/run/resolvconf", "/sbin", "/usr")
PROPAGATION = {
    Propagation.PRIVATE: "rprivate",
    Propagation.HOST_TO_TASK: "rslave",
    Propagation.BIDIRECTIONAL: "rshared",
}
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
READ_ONLY_OPTIONS = ["ro", "rro"] if KERNEL >= (5, 12) else ["ro"]  # The second also covers mounts below.
INERT = ["nosuid", "noexec", "nodev"]
PROC = {"destination": "/proc", "type": "proc", "source": "proc", "options": INERT}
SYS = {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": [*INERT, "ro"]}
DEV = [
    {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755", "size=65536k"]},
    {
        "destination": "/dev/pts",
        "type": "devpts",
        "source": "devpts",
        "options": ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"],
    },
    {"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": [*INERT, "mode=1777", "size=65536k"]},
    {"destination": "/dev/mqueue", "type": "mqueue", "source": "mqueue", "options": INERT},
]
MASKED = ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/proc/scsi", "/sys/firmware"]
READ_ONLY = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"]


def describe(
    launch: TaskLaunch,
    config: ExecConfig,
    settings: ExecSettings,
    *,
    user: User,
    chroot_env: Mapping[str, str],
    cgroup: Cgroup,
    folder: Path,
) -> Json:
    root = os.path.realpath(launch.task_dir)
    caps = capabilities.granted(settings.allow_caps, config.cap_add, config.cap_drop)
    manages_devices = launch.csi_plugin and "sys_admin" in caps
    own = _own_mounts(launch, folder)
    system = [_bind(Mount(host_path="/dev", task_path="/dev"))] if manages_devices else DEV
    modes = {mount.propagation for mount in own}
    hostname = launch.network.hostname if launch.network else ""
    devices = [_device(device) for device in launch.devices]
    rules = [
        {
            "allow": True,
            "type": found["type"],
            "major": found["major"],
            "minor": found["minor"],
            "access": d.permissions,
        }
        for d, found in zip(launch.devices, devices, strict=True)
    ]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": root},
        "hostname": hostname,
        "process": _process(launch, config, user, caps),
        "mounts": [PROC, SYS, *system, *_chroot_mounts(root, chroot_env, own), *map(_bind, own)],
        "linux": {
            "namespaces": _namespaces(launch, config, settings),
            "cgroupsPath": f"/{cgroup.path}",
            "resources": {
                **_resources(launch, settings, cgroup),
                "devices": [{"allow": manages_devices, "access": "rwm"}, *rules],
            },
            "devices": devices,
            "rootfsPropagation": "rshared" if Propagation.BIDIRECTIONAL in modes else "rslave",
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
        },
    }


def _process(launch: TaskLaunch, config: ExecConfig, user: User, caps: frozenset[str]) -> Json:
    if config.work_dir and not os.path.isabs(config.work_dir):
        raise Invalid("work_dir must be an absolute path")
    held = sorted(f"CAP_{name.upper()}" for name in caps)
    kinds = ("bounding", "effective", "permitted", *(("inheritable", "ambient") if user.uid else ()))
    found = own_program(launch.task_dir, config.command)
    return {
        "args": [f"/{found}" if found else config.command, *config.args],
        "env": [f"{name}={value}" for name, value in {"PATH": SYSTEM_PATH, **user.introduce(launch.env)}.items()],
        "cwd": config.work_dir or "/",
        "user": {"uid": user.uid, "gid": user.gid, "additionalGids": user.groups},
        "capabilities": dict.fromkeys(kinds, held),
        "noNewPrivileges": True,
    }


def _namespaces(launch: TaskLaunch, config: ExecConfig, settings: ExecSettings) -> list[Json]:
    namespaces: list[Json] = [{"type": "mount"}]
    if (config.pid_mode or settings.default_pid_mode) != "host":
        namespaces.append({"type": "pid"})
    if (config.ipc_mode or settings.default_ipc_mode) != "host":
        namespaces.append({"type": "ipc"})
    if launch.network:
        namespaces.append({"type": "network", "path": launch.network.namespace_path})
        if launch.network.hostname:
            namespaces.append({"type": "uts"})
    return namespaces


def _resources(launch: TaskLaunch, settings: ExecSettings, cgroup: Cgroup) -> Json:
    limits, memory = launch.limits, {}
    if hard := limits.hard_memory_bytes:
        memory = {"limit": hard, "swap": hard} if cgroup.limits_swap() else {"limit": hard, "swappiness": 0}
    if limits.soft_memory_bytes:
        memory["reservation"] = limits.soft_memory_bytes
    return {
        "memory": memory,
        "cpu": {"shares": cpu_shares(limits), "cpus": core_list(limits)},
        "pids": {"limit": settings.pids_limit or -1},
    }


def _own_mounts(launch: TaskLaunch, folder: Path) -> list[Mount]:
    resolver = names.write_resolver(folder, names.dns_of(launch), own_network=bool(launch.network))
    mounts = [
        Mount(host_path=launch.shared_dir, task_path="/alloc"),
        Mount(host_path=resolver, task_path="/etc/resolv.conf", read_only=True),
    ]
    # The root brings its own `secrets` along. The task could turn that into a link, so it is never a mount's source.
    if Path(launch.secrets_dir) != Path(launch.task_dir, "secrets"):
        mounts.append(Mount(host_path=launch.secrets_dir, task_path="/secrets"))
    if launch.network:
        mounts.append(Mount(host_path=names.write_hosts(folder, launch), task_path="/etc/hosts", read_only=True))
    return sorted([*mounts, *launch.mounts], key=lambda mount: len(parts_beneath(mount.task_path)))


def _bind(mount: Mount) -> Json:
    return {
        "destination": "/" + "/".join(parts_beneath(mount.task_path)),
        "type": "bind",
        "source": mount.host_path,
        "options": ["rbind", PROPAGATION[mount.propagation], *(READ_ONLY_OPTIONS if mount.read_only else [])],
    }


def _chroot_mounts(root: str, chroot_env: Mapping[str, str], own: list[Mount]) -> list[Json]:
    pairs = chroot_env.items() or [(path, path) for path in DEFAULT_CHROOT]
    shown = [Mount(host_path=host, task_path=path, read_only=True) for host, path in pairs if os.path.exists(host)]
    shown.sort(key=lambda mount: len(parts_beneath(mount.task_path)))
    mounts = []
    for position, mount in enumerate(shown):
        parts = parts_beneath(mount.task_path)
        for later in (*shown[position + 1 :], *own):
            inner = parts_beneath(later.task_path)
            if inner[: len(parts)] == parts and not os.path.lexists(Path(mount.host_path, *inner[len(parts) :])):
                make_mount_point(root, later.task_path, later.host_path)
        mounts.append(_overlay(root, mount) if _has_files(root, parts) else _bind(mount))
    return mounts


def _has_files(root: str, parts: tuple[str, ...]) -> bool:
    try:
        with folder_beneath(root, parts) as folder:
            return bool(os.listdir(folder))
    except (FileNotFoundError, Invalid):
        return False


def _overlay(root: str, mount: Mount) -> Json:
    """Lays the task's own files, such as a template in `etc/`, over the host's."""
    path = "/".join(parts_beneath(mount.task_path))
    layers = (f"{root}/{path}", mount.host_path)
    escaped = ":".join(layer.replace("\\", "\\\\").replace(":", "\\:").replace(",", "\\,") for layer in layers)
    return {"destination": f"/{path}", "type": "overlay", "source": "overlay", "options": ["ro", f"lowerdir={escaped}"]}


def _device(device: Device) -> Json:
    status = os.stat(device.host_path)
    if not (stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode)):
        raise Invalid(f"{device.host_path} is not a device")
    return {
        "path": "/" + "/".join(parts_beneath(device.task_path)),
        "type": "b" if stat.S_ISBLK(status.st_mode) else "c",
        "major": os.major(status.st_rdev),
        "minor": os.minor(status.st_rdev),
        "fileMode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "gid": status.st_gid,
    }

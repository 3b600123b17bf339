"""What a container has mounted, within what the client allows."""

import os
from pathlib import Path

from steppe.client.drivers.base import Mount, Propagation, TaskLaunch
from steppe.client.drivers.docker.engine import Json
from steppe.client.drivers.docker.settings import VolumeSettings
from steppe.errors import Invalid
from steppe.specs.drivers.docker import DockerConfig, DockerMount

PROPAGATION = {Propagation.PRIVATE: "", Propagation.HOST_TO_TASK: "rslave", Propagation.BIDIRECTIONAL: "rshared"}
CURE = "Set volumes { enabled = true } in the client's plugin block."


def storage(launch: TaskLaunch, config: DockerConfig, settings: VolumeSettings, own: list[Mount]) -> Json:
    """The part of a container's HostConfig that concerns mounts. `own` are further mounts of the driver's."""
    folders = {"/alloc": launch.shared_dir, "/local": f"{launch.task_dir}/local", "/secrets": launch.secrets_dir}
    binds = [_volume(text, launch, config, settings) for text in config.volumes]
    mounts = [_mount(mount, launch, settings) for mount in (*config.mount, *config.mounts)]
    taken = {bind.split(":")[1] for bind in binds} | {mount["Target"] for mount in mounts}
    taken |= {os.path.join("/", mount.task_path) for mount in launch.mounts}
    defaults = [Mount(host_path=host, task_path=path) for path, host in folders.items()] + own
    if launch.csi_plugin and config.privileged:
        defaults.append(Mount(host_path="/dev", task_path="/dev"))
    for mount in (*(mount for mount in defaults if mount.task_path not in taken), *launch.mounts):
        target = os.path.join("/", mount.task_path)
        label = mount.selinux_label or (settings.selinuxlabel if target in folders else "")
        if label:  # Only this older form can relabel. It would also make a source that is missing.
            os.stat(mount.host_path)
            options = ("ro" if mount.read_only else "", label, PROPAGATION[mount.propagation])
            binds.append(f"{mount.host_path}:{target}:{','.join(filter(None, options))}")
        else:
            mounts.append(_bind(mount.host_path, target, mount.read_only, PROPAGATION[mount.propagation]))
    return {"Binds": binds, "Mounts": mounts, "VolumeDriver": config.volume_driver}


def _bind(source: str, target: str, read_only: bool, propagation: str) -> Json:
    options = {"BindOptions": {"Propagation": propagation}} if propagation else {}
    return {"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only, **options}


def _host_path(source: str, launch: TaskLaunch, settings: VolumeSettings) -> str:
    path = os.path.normpath(os.path.join(launch.task_dir, source))
    if settings.enabled:
        return path
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(Path(launch.task_dir).resolve().parent):
        raise Invalid(f"volumes are not enabled; cannot mount host path {source!r}. {CURE}")
    return str(real)


def _volume(text: str, launch: TaskLaunch, config: DockerConfig, settings: VolumeSettings) -> str:
    source, *rest = text.split(":")
    if not source or len(rest) not in (1, 2):
        raise Invalid(f"invalid docker volume {text!r}: write it as SOURCE:DESTINATION[:MODE]")
    if not config.volume_driver or os.path.isabs(source):
        source = _host_path(source, launch, settings)
    elif not settings.enabled:
        raise Invalid(f"volumes are not enabled; cannot use the volume driver {config.volume_driver!r}. {CURE}")
    if ":" in source:
        raise Invalid(f"the source of the volume {text!r} has ':' in its path; use a mount block")
    options = ",".join(filter(None, [*rest[1:], settings.selinuxlabel]))
    return ":".join(filter(None, [source, rest[0], options]))


def _mount(mount: DockerMount, launch: TaskLaunch, settings: VolumeSettings) -> Json:
    if mount.type == "bind":
        propagation = mount.bind_options.propagation if mount.bind_options else ""
        return _bind(_host_path(mount.source, launch, settings), mount.target, mount.readonly, propagation)
    described: Json = {"Type": mount.type, "Source": mount.source, "Target": mount.target, "ReadOnly": mount.readonly}
    if mount.type == "tmpfs":
        if tmpfs := mount.tmpfs_options:
            described["TmpfsOptions"] = {"SizeBytes": tmpfs.size, "Mode": tmpfs.mode}
    elif not settings.enabled:
        raise Invalid(f"volumes are not enabled; cannot mount volume {mount.source!r}. {CURE}")
    elif options := mount.volume_options:
        driver = options.driver_config and {
            "Name": options.driver_config.name,
            "Options": options.driver_config.options,
        }
        described["VolumeOptions"] = {"NoCopy": options.no_copy, "Labels": options.labels, "DriverConfig": driver}
    return described

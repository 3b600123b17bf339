"""The built-in plugin's node service."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from steppe.csi import wire_pb2 as wire
from steppe.csi.mounts import bind, boot_id, is_mounted, unmount
from steppe.csi.plugin import loop
from steppe.csi.plugin.pool import Holder, Item, Pool, grow_file_system, run_tool
from steppe.csi.protocol import Code, PluginError

CLOSE_WAIT_S = 5
# The plugin mounts one level down, on a name that it can remove. That also undoes the copies of the mount that
# other mount namespaces have taken, which would keep the image open.
STAGED = "volume"


@dataclass(frozen=True)
class NodeService:
    pool: Pool
    node: str

    def stage(self, request: wire.Stage) -> wire.Empty:
        staged, block = _path(request.staging_target_path) / STAGED, request.volume_capability.HasField("block")
        with self.pool.working_on("volumes", request.volume_id) as volume:
            if not volume.facts().formatted and not block:
                raise PluginError(Code.FAILED_PRECONDITION, "the volume has no file system")
            if (holder := volume.holders().get(self.node)) is None:
                raise PluginError(Code.FAILED_PRECONDITION, f"the volume is not attached to {self.node}")
            if not is_mounted(staged):
                volume.set_holder(self.node, Holder(holder.read_only, boot_id(), "" if block else str(staged)))
                self._mount(volume, staged, holder.read_only, request.volume_capability)
        return wire.Empty()

    def _mount(self, volume: Item, staged: Path, read_only: bool, capability: wire.Capability) -> None:
        block = capability.HasField("block")
        _make_mount_point(staged, block)
        try:
            with loop.attach(volume.image, read_only=read_only, lasting=block) as device:
                if block:
                    bind(device, staged)
                else:
                    if volume.grow_mark.exists() and not read_only:
                        grow_file_system(device)
                        volume.grow_mark.unlink()
                    options = [*capability.mount.mount_flags, *(("ro", "noload") if read_only else ("rw",))]
                    run_tool("mount", "-t", "ext4", "-o", ",".join(options), device, staged)
        except BlockingIOError:
            raise PluginError(Code.FAILED_PRECONDITION, "the volume is still open elsewhere") from None

    def unstage(self, request: wire.Undo) -> wire.Empty:
        staged = _path(request.path) / STAGED
        with self.pool.working_on("volumes", request.volume_id) as volume:
            holder = volume.holders().get(self.node)
            writes = holder is not None and not holder.read_only
            devices = loop.devices_of(volume.image) if volume.exists and holder and not holder.mount_point else []
            ours = [device for device in devices if writes or _is_device(staged, device)]
            _remove_mount_point(staged)
            for device in ours:
                loop.release(device)
            if holder is not None:
                if writes and holder.boot_id:
                    _await_closing(volume)
                volume.set_holder(self.node, Holder(holder.read_only))
        return wire.Empty()

    def publish(self, request: wire.Publish) -> wire.Empty:
        staged, target = _path(request.staging_target_path) / STAGED, _path(request.target_path)
        block = request.volume_capability.HasField("block")
        with self.pool.working_on("volumes", request.volume_id) as volume:
            if (holder := volume.holders().get(self.node)) is None or not is_mounted(staged):
                raise PluginError(Code.FAILED_PRECONDITION, "the volume is not staged")
            if block and request.readonly and not holder.read_only:
                raise PluginError(Code.INVALID_ARGUMENT, "a read-only block device needs a reader-only access mode")
            if not is_mounted(target):
                _make_mount_point(target, block)
                bind(staged, target)
            if request.readonly:
                run_tool("mount", "-o", "remount,bind,ro", target)
        return wire.Empty()

    def unpublish(self, request: wire.Undo) -> wire.Empty:
        _remove_mount_point(_path(request.path))
        return wire.Empty()

    def expand(self, request: wire.NodeExpand) -> wire.Expanded:
        with self.pool.working_on("volumes", request.volume_id) as volume:
            holder = volume.holders().get(self.node)
            if holder is None or holder.read_only or not (devices := loop.devices_of(volume.image)):
                raise PluginError(Code.FAILED_PRECONDITION, "the volume is not staged for writing")
            loop.grow(devices[0])
            if holder.mount_point and volume.grow_mark.exists():
                try:
                    run_tool("resize2fs", devices[0])
                except PluginError as error:  # Growing a mounted file system takes CAP_SYS_RESOURCE.
                    raise PluginError(Code.FAILED_PRECONDITION, f"it grows at its next mount: {error.text}") from None
                volume.grow_mark.unlink()
            return wire.Expanded(capacity_bytes=volume.size_bytes)


def _path(text: str) -> Path:
    if not text.startswith("/"):
        raise PluginError(Code.INVALID_ARGUMENT, f"the path {text!r} is not absolute")
    return Path(text)


def _is_device(path: Path, device: str) -> bool:
    return path.is_block_device() and path.stat().st_rdev == os.stat(device).st_rdev


def _make_mount_point(path: Path, block: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if block:
        path.touch()
    else:
        path.mkdir(exist_ok=True)


def _remove_mount_point(path: Path) -> None:
    unmount(path)
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


def _await_closing(volume: Item) -> None:
    """The kernel frees a device a moment after its last user."""
    deadline_s = time.monotonic() + CLOSE_WAIT_S
    while loop.is_locked(volume.image):
        if time.monotonic() > deadline_s:
            raise PluginError(Code.FAILED_PRECONDITION, "something on this node still has the volume mounted or open")
        time.sleep(0.01)

"""The built-in plugin over gRPC, on real loop devices. Nodes "a" and "b" share a folder."""

import errno
import os
import types

import pytest

from steppe.csi import protocol as csi
from steppe.csi import wire_pb2 as wire
from steppe.csi.connection import SocketPlugin
from steppe.csi.plugin import loop
from steppe.csi.plugin.main import answers, declare_off, listen
from steppe.csi.plugin.pool import Holder, Pool
from steppe.csi.protocol import PluginError
from steppe.errors import Conflict
from tests.volumes.rig import MIB, lose_mounts, need_loop_devices

FILES = csi.capability("single-node-writer", "file-system", "", ())
BLOCK = csi.capability("single-node-writer", "block-device", "", ())


class Node:
    def __init__(self, home, name):
        self.name, self.socket = name, home / f"{name}.sock"
        self.staging, self.target = home / f"{name}-staging", home / f"{name}-target"

    def call(self, call, **fields):
        return SocketPlugin(self.socket).call(call, call.request(**fields), 120)

    async def create(self, name="v", mib=16, capability=FILES, **fields):
        size = {"required_bytes": mib * MIB}
        made = await self.call(csi.CREATE, name=name, capacity_range=size, volume_capabilities=[capability], **fields)
        return made.volume.volume_id

    async def mount(self, volume, capability=FILES, **fields):
        await self.call(csi.ATTACH, volume_id=volume, node_id=self.name, volume_capability=capability)
        staged = {"volume_id": volume, "staging_target_path": str(self.staging), "volume_capability": capability}
        await self.call(csi.STAGE, **staged)
        await self.call(csi.PUBLISH, **staged, target_path=str(self.target), **fields)

    async def unmount(self, volume):
        await self.call(csi.UNPUBLISH, volume_id=volume, path=str(self.target))
        await self.call(csi.UNSTAGE, volume_id=volume, path=str(self.staging))
        await self.call(csi.DETACH, volume_id=volume, node_id=self.name)

    def size_mib(self):
        facts = os.statvfs(self.target)
        return facts.f_blocks * facts.f_frsize / MIB


@pytest.fixture
async def zone(tmp_path):
    need_loop_devices()
    pool, nodes = Pool(tmp_path / "pool"), [Node(tmp_path, name) for name in ("a", "b", "far")]
    pools = [pool, pool, Pool(tmp_path / "other")]
    servers = [await listen(answers(p, n.name, "z", False), n.socket) for p, n in zip(pools, nodes, strict=True)]
    yield types.SimpleNamespace(pool=pool, **{node.name: node for node in nodes})
    lose_mounts(tmp_path)
    for volume in pool.items("volumes"):
        for device in loop.devices_of(volume.image):
            loop.release(device)
    for server in servers:
        server.close()
        await server.wait_closed()


async def test_data_follows_the_volume_and_every_call_can_be_repeated(zone):
    volume = await zone.a.create()
    assert await zone.b.create() == volume
    for _ in range(2):
        await zone.a.mount(volume)
    (zone.a.target / "note").write_text("kept")
    for _ in range(2):
        await zone.a.unmount(volume)
    await zone.b.mount(volume, readonly=True)
    assert (zone.b.target / "note").read_text() == "kept" and not zone.a.target.exists()
    with pytest.raises(OSError, match="Read-only"):
        (zone.b.target / "more").touch()
    with pytest.raises(PluginError, match="attached to b"):
        await zone.a.call(csi.DELETE, id=volume)
    await zone.b.unmount(volume)
    for _ in range(2):
        await zone.a.call(csi.DELETE, id=volume)
    assert not zone.pool.items("volumes")


async def test_the_size_is_a_real_limit_and_can_grow(zone):
    volume = await zone.a.create()
    await zone.a.mount(volume)
    with pytest.raises(OSError) as full:
        (zone.a.target / "big").write_bytes(bytes(20 * MIB))
    assert full.value.errno == errno.ENOSPC
    await zone.a.call(csi.EXPAND, volume_id=volume, capacity_range={"required_bytes": 64 * MIB})
    try:
        await zone.a.call(csi.NODE_EXPAND, volume_id=volume, volume_path=str(zone.a.target))
    except PluginError as error:  # In a container, root may lack the right to grow a mounted file system.
        assert "grows at its next mount" in error.text
        await zone.a.unmount(volume)
        await zone.a.mount(volume)
    (zone.a.target / "big").write_bytes(bytes(20 * MIB))


async def test_a_snapshot_and_a_clone_hold_what_was_written_before(zone):
    volume = await zone.a.create()
    await zone.a.mount(volume)
    (zone.a.target / "note").write_text("before")
    snapshot = (await zone.a.call(csi.CREATE_SNAPSHOT, source_volume_id=volume, name="s")).snapshot.snapshot_id
    copies = [await zone.a.create("clone", 64, volume_content_source={"volume": {"id": volume}})]
    (zone.a.target / "note").write_text("after")
    copies.append(await zone.a.create("restored", 64, volume_content_source={"snapshot": {"id": snapshot}}))
    for copy in copies:
        await zone.b.mount(copy)
        assert (zone.b.target / "note").read_text() == "before" and zone.b.size_mib() > 40
        await zone.b.unmount(copy)
    first = await zone.a.call(csi.LIST_VOLUMES, max_entries=2)
    rest = await zone.a.call(csi.LIST_VOLUMES, starting_token=first.next_token)
    assert sorted(entry.volume.volume_id for entry in [*first.entries, *rest.entries]) == sorted([volume, *copies])
    await zone.a.call(csi.DELETE_SNAPSHOT, id=snapshot)
    assert not (await zone.a.call(csi.LIST_SNAPSHOTS)).entries


async def test_a_block_volume_is_a_device_of_its_size(zone):
    volume = await zone.a.create(capability=BLOCK)
    await zone.a.mount(volume, BLOCK)
    with open(zone.a.target, "r+b") as device:
        device.write(b"raw")
        assert device.seek(0, os.SEEK_END) == 16 * MIB
    await zone.a.unmount(volume)
    assert zone.pool.item("volumes", volume).image.read_bytes()[:3] == b"raw"


async def test_it_claims_no_fence_while_the_node_has_the_image_open(zone):
    volume = await zone.a.create()
    await zone.a.mount(volume)
    with pytest.raises(PluginError, match="still has the volume open"):
        await zone.b.call(csi.DETACH, volume_id=volume, node_id="a")
    with pytest.raises(PluginError, match="not in the folder"):
        await zone.far.call(csi.DETACH, volume_id=volume, node_id="a")
    with pytest.raises(PluginError, match="attached to a"):
        await zone.b.mount(volume)
    with pytest.raises(Conflict, match="still has"):
        declare_off(zone.pool.folder, "a")


async def test_another_machine_is_fenced_only_at_an_operators_word(zone):
    volume = await zone.a.create()
    zone.pool.item("volumes", volume).set_holder("a", Holder(False, "the boot of another machine"))
    with pytest.raises(PluginError, match="-powered-off a"):
        await zone.b.call(csi.DETACH, volume_id=volume, node_id="a")
    assert declare_off(zone.pool.folder, "a") == [volume]
    await zone.b.call(csi.DETACH, volume_id=volume, node_id="a")
    with pytest.raises(PluginError, match="not attached to a"):
        await zone.a.call(csi.STAGE, volume_id=volume, staging_target_path=str(zone.a.staging), volume_capability=FILES)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"capability": csi.capability("multi-node-multi-writer", "file-system", "", ())}, "one writer"),
        ({"capability": csi.capability("single-node-writer", "file-system", "xfs", ())}, "ext4"),
        ({"parameters": {"speed": "high"}}, "only parameter"),
        ({"accessibility_requirements": {"requisite": [{"segments": {"zone": "y"}}]}}, "RESOURCE_EXHAUSTED"),
        ({"volume_content_source": {"snapshot": {"id": "../volumes"}}}, "NOT_FOUND"),
    ],
)
async def test_what_it_cannot_make_is_refused(zone, fields, cause):
    with pytest.raises(PluginError, match=cause):
        await zone.a.create(**fields)
    assert not zone.pool.items("volumes")


async def test_a_secret_that_a_plugin_quotes_is_taken_out_of_its_error(tmp_path):
    def complain(request):
        raise PluginError(csi.Code.INTERNAL, f"cannot log in with {request.secrets['key']}")

    server = await listen({csi.DELETE: complain}, tmp_path / "s.sock")
    with pytest.raises(PluginError, match=r"with \[REDACTED\]$"):
        await SocketPlugin(tmp_path / "s.sock").call(csi.DELETE, wire.Delete(secrets={"key": "hunter2"}), 60)
    server.close()
    await server.wait_closed()

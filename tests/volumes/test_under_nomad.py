"""Real Nomad drives the built-in plugin, which checks our messages against another implementation."""

import functools

import pytest

from tests.support import nomad
from tests.support.cluster import until
from tests.volumes import rig


@pytest.mark.nomad
def test_nomad_creates_mounts_snapshots_expands_and_deletes():
    rig.need_loop_devices()
    with rig.nomad_with_plugin() as (address, _):
        api = functools.partial(nomad.call, address)

        def run_once(name, source, script):
            api("PUT", "jobs", {"Job": api("PUT", "jobs/parse", {"JobHCL": rig.confined(name, source, script)})})
            ended = ("complete", "failed")
            (alloc,) = until(
                name, lambda: [a for a in api("GET", f"job/{name}/allocations") if a["ClientStatus"] in ended]
            )
            assert alloc["ClientStatus"] == "complete", [
                e["DisplayMessage"] for e in alloc["TaskStates"]["t"]["Events"]
            ]
            until("its release", lambda: not api("GET", f"volume/csi/{source}")["WriteAllocs"])

        made = rig.create(api, "first")
        assert made["Capacity"] == 16 * rig.MIB and list(made["Topologies"][-1]["Segments"]) == ["node"]
        run_once("write", "first", "echo kept > /data/note")
        wanted = {"SourceVolumeID": "first", "Name": "s", "PluginID": "images"}
        (snapshot,) = api("PUT", "volumes/snapshot", {"Snapshots": [wanted]})["Snapshots"]
        assert (
            api("GET", "volumes/snapshot?plugin_id=images")["Snapshots"][0]["CreateTime"] == snapshot["CreateTime"] > 0
        )
        rig.create(api, "second", SnapshotID=snapshot["ID"])
        assert rig.create(api, "second", 64, SnapshotID=snapshot["ID"])["Capacity"] == 64 * rig.MIB
        run_once("read", "second", "grep kept /data/note && head -c 30000000 /dev/zero > /data/big")
        api("DELETE", f"volumes/snapshot?plugin_id=images&snapshot_id={snapshot['ID']}")
        api("DELETE", "volume/csi/first/delete")
        assert len(api("GET", "volumes/external?plugin_id=images")["Volumes"]) == 1

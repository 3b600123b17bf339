"""`job plan` on Steppe and on Nomad, for the same jobs on the same simulated nodes."""

import json
import uuid
from functools import partial

import pytest

from tests.support import nomad
from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.nomad

PASSIVE = 'min_heartbeat_ttl = "2h"\nheartbeat_grace = "2h"\nfailover_heartbeat_ttl = "2h"'
COUNTS = ("Place", "Stop", "Migrate", "Ignore", "InPlaceUpdate", "DestructiveUpdate", "Canary", "Preemptions")
REASONS = (
    *("NodesEvaluated", "NodesFiltered", "NodesExhausted", "CoalescedFailures"),
    *("ConstraintFiltered", "DimensionExhausted", "ClassFiltered", "ClassExhausted"),
    *("NodePool", "NodesInPool", "NodesAvailable"),
)
VOLUME_ZONES = {"csi": "dc2", "csi-far": "dc9"}
MODES = 'access_mode = "single-node-writer"\nattachment_mode = "file-system"'


def node_document(n):
    zone, cores = f"dc{n % 3}", 8 if n < 2 else 16
    address = {"Family": "ipv4", "Alias": "default", "Address": f"127.1.0.{n + 1}"}
    topology = [{"ID": core, "Grade": True, "BaseSpeed": 1000, "MaxSpeed": 1000} for core in range(cores)]
    plugin = {"ID": f"n{n}", "MaxVolumes": 5, "AccessibleTopology": {"Segments": {"zone": zone}}}
    return {
        "ID": str(uuid.UUID(int=n + 1)),
        "SecretID": str(uuid.uuid4()),
        "Name": f"n{n}",
        "Status": "ready",
        "Datacenter": zone,
        "NodePool": "edge" if n == 6 else "default",
        "NodeClass": "small" if n < 2 else "",
        "Meta": {"rack": f"r{n % 2}"},
        "Attributes": {"kernel.name": "linux", "nomad.version": "1.11.3", "driver.raw_exec": "1", "v": f"1.{n}.0"},
        "Drivers": {"raw_exec": {"Detected": True, "Healthy": True}},
        "HostVolumes": {"data": {"Name": "data", "Path": "/srv", "ReadOnly": n == 0}} if n < 2 else None,
        "ReservedResources": {},
        "NodeResources": {
            "Cpu": {"CpuShares": cores * 1000, "TotalCpuCores": cores, "ReservableCpuCores": list(range(cores))},
            "Processors": {"Topology": {"Nodes": [0], "Distances": [[10]], "Cores": topology}},
            "Memory": {"MemoryMB": cores * 1024},
            "Disk": {"DiskMB": 50_000},
            "Networks": [{"Mode": "host", "Device": "eth0", "IP": address["Address"], "MBits": 1000}],
            "NodeNetworks": [{"Mode": "host", "Device": "eth0", "Addresses": [address]}],
            "MinDynamicPort": 20_000,
            "MaxDynamicPort": 20_010,
        },
        "CSINodePlugins": {"disks": {"PluginID": "disks", "Healthy": n != 1, "NodeInfo": plugin}} if n else None,
    }


def spec(count=2, kind="service", job="", group="", task="", resources="cpu = 50\nmemory = 32", driver="raw_exec"):
    config = 'image = "x"' if driver == "docker" else 'command = "/bin/true"'
    count = "" if kind.startswith("sys") else f"count = {count}"
    body = f'task "t" {{\ndriver = "{driver}"\nconfig {{\n{config}\n}}\nresources {{\n{resources}\n}}\n{task}\n}}'
    return f'job "NAME" {{\ntype = "{kind}"\n{job}\ngroup "g" {{\n{count}\n{group}\n{body}\n}}\n}}\n'


def block(name, **fields):
    return f"{name} {{\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()) + "}\n"


def network(*ports):
    return f"network {{\n{''.join(ports)}}}\n"


def csi(source):
    return f'volume "v" {{\ntype = "csi"\nsource = "{source}"\n{MODES}\n}}\n'


constraint = partial(block, "constraint")
ENV = block("env", A="1")
SECOND_GROUP = 'group "h" {\ntask "t" {\ndriver = "raw_exec"\nconfig {\ncommand = "x"\n}\n}\n}'
NEW = {
    "service": spec(3),
    "batch": spec(5, "batch"),
    "system": spec(kind="system"),
    "sysbatch": spec(kind="sysbatch"),
    "two-groups": spec(job=SECOND_GROUP),
    "none": spec(0),
    "memory": spec(3, resources="memory = 99999"),
    "cpu": spec(resources="cpu = 99999"),
    "disk": spec(group=block("ephemeral_disk", size=60_000)),
    "cores": spec(resources="cores = 17"),
    "partly": spec(7, resources="memory = 9000"),
    "driver": spec(driver="docker"),
    "no-datacenter": spec(job='datacenters = ["none"]'),
    "wildcard": spec(job='datacenters = ["*1"]', resources="memory = 99999"),
    "pool": spec(job='node_pool = "edge"', resources="memory = 9000"),
    "all-pools": spec(8, job='node_pool = "all"\n' + constraint(distinct_hosts=True)),
    "version": spec(job=constraint(attribute="${attr.v}", version=">= 2")),
    "regexp": spec(group=constraint(attribute="${meta.rack}", regexp="^x")),
    "is-set": spec(task=constraint(attribute="${meta.gpu}", operator="is_set")),
    "filter-and-full": spec(group=constraint(attribute="${meta.rack}", value="r1"), resources="memory = 99999"),
    "distinct-property": spec(5, group=constraint(distinct_property="${meta.rack}", value="2")),
    "no-property": spec(group=constraint(distinct_property="${meta.none}")),
    "static-port": spec(8, group=network(block('port "p"', static=80))),
    "dynamic-ports": spec(group=network(*(block(f'port "p{n}"') for n in range(13)))),
    "host-network": spec(group=network(block('port "p"', host_network="wan"))),
    "cni": spec(group=block("network", mode="cni/x")),
    "affinity": spec(6, group=block("affinity", attribute="${meta.rack}", value="r1")),
    "host-volume": spec(group=block('volume "v"', type="host", source="data"), resources="memory = 5000"),
    "no-host-volume": spec(group=block('volume "v"', type="host", source="none")),
    "csi": spec(1, group=csi("csi")),
    "csi-missing": spec(1, group=csi("none")),
    "csi-far": spec(1, group=csi("csi-far")),
    "system-full": spec(kind="system", resources="memory = 9000"),
    "system-some": spec(kind="system", job=constraint(attribute="${meta.rack}", value="r1")),
    "system-nowhere": spec(kind="system", job=constraint(attribute="${meta.rack}", value="none")),
    "system-property": spec(kind="system", job=constraint(distinct_property="${meta.rack}")),
}
CHANGED = {
    "same": (spec(), spec()),
    "up": (spec(2), spec(5)),
    "down": (spec(5), spec(2)),
    "zero": (spec(2), spec(0)),
    "rolling": (spec(3), spec(3, task=ENV)),
    "parallel": (spec(3), spec(3, task=ENV, group=block("update", max_parallel=2))),
    "canary": (spec(3), spec(3, task=ENV, group=block("update", canary=2))),
    "down-and-rolling": (spec(4), spec(2, task=ENV)),
    "in-place": (spec(), spec(task='kill_timeout = "9s"')),
    "satisfied": (spec(), spec(job=constraint(attribute="${attr.kernel.name}", value="linux"))),
    "moved": (spec(job='datacenters = ["dc0"]'), spec(job='datacenters = ["dc1"]')),
    "too-big": (spec(), spec(resources="memory = 99999")),
    "more-groups": (spec(), spec(job=SECOND_GROUP)),
    "fewer-groups": (spec(job=SECOND_GROUP), spec()),
    "batch-changed": (spec(3, "batch"), spec(3, "batch", task=ENV)),
}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    home, nodes = tmp_path_factory.mktemp("plans"), [node_document(n) for n in range(7)]
    (home / "fleet.json").write_text(json.dumps(nodes))
    with nomad.agent(home / "nomad", f"server {{\n{PASSIVE}\n}}") as (address, rpc), Cluster(server=PASSIVE) as ours:
        theirs = partial(nomad.call, address)
        nomad.register_nodes(address, rpc, nodes)
        ours.cli("fleet", f"-servers=127.0.0.1:{ours.server.rpc}", "-register-only", home / "fleet.json")
        yield ours.api, theirs


def register_volume(api, name, zone):
    volume = {
        "ID": name,
        "Name": name,
        "ExternalID": name,
        "PluginID": "disks",
        "RequestedCapabilities": [{"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}],
        "RequestedTopologies": {"Required": [{"Segments": {"zone": zone}}]},
    }
    api("PUT", f"volume/csi/{name}", {"Volumes": [volume]})


def parse(api, name, text):
    return api("PUT", "jobs/parse", {"JobHCL": text.replace("NAME", name), "Canonicalize": True})


def run(api, job):
    eval_id = api("PUT", "jobs", {"Job": job})["EvalID"]
    until("an evaluation", lambda: api("GET", f"evaluation/{eval_id}")["Status"] == "complete")


def outcome(api, job):
    plan = api("PUT", f"job/{job['ID']}/plan", {"Job": job, "Diff": True})
    updates, failures = plan["Annotations"]["DesiredTGUpdates"] or {}, plan["FailedTGAllocs"] or {}
    counts = {(group, key): found[key] for group, found in updates.items() for key in COUNTS if found[key]}
    reasons = {(group, key): found[key] for group, found in failures.items() for key in REASONS if found[key]}
    return counts, reasons, plan["Diff"]


@pytest.mark.parametrize("name", [*NEW, *CHANGED])
def test_plans_agree(both, name):
    before, after = CHANGED.get(name) or (None, NEW[name])
    outcomes = []
    for api in both:
        if name in VOLUME_ZONES:
            register_volume(api, name, VOLUME_ZONES[name])
        if before is not None:
            run(api, parse(api, name, before))
        outcomes.append(outcome(api, parse(api, name, after)))
    for mine, wanted in zip(*outcomes, strict=True):
        assert mine == wanted


@pytest.mark.parametrize(
    ("name", "change", "ours", "theirs"),
    [
        ("rolled", {"task": ENV}, {"DestructiveUpdate": 1, "Ignore": 5}, {"DestructiveUpdate": 6, "Place": 6}),
        (
            "narrowed",
            {"job": 'datacenters = ["dc0"]'},
            {"InPlaceUpdate": 2, "Stop": 4},
            {"InPlaceUpdate": 2, "Stop": 4, "Place": 2},
        ),
    ],
)
def test_a_system_jobs_plan_counts_each_allocation_once_unlike_nomads(both, name, change, ours, theirs):
    for api, expected in zip(both, (ours, theirs), strict=True):
        run(api, parse(api, name, spec(kind="system")))
        counts, _, _ = outcome(api, parse(api, name, spec(kind="system", **change)))
        assert {key: count for (_, key), count in counts.items()} == expected


def test_new_replicas_do_not_hold_up_a_rollout_unlike_in_nomad(both):
    expectations = ({"Place": 2, "DestructiveUpdate": 1, "Ignore": 1}, {"Place": 2, "Ignore": 2})
    for api, expected in zip(both, expectations, strict=True):
        run(api, parse(api, "up-and-rolling", spec(2)))
        counts, _, _ = outcome(api, parse(api, "up-and-rolling", spec(4, task=ENV)))
        assert {key: count for (_, key), count in counts.items()} == expected

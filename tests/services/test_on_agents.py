"""The routes, `job plan` and DNS, on real agents."""

import json
import random
import socket

import dns.flags
import dns.message
import dns.query
import dns.rcode
import pytest

from steppe.api.dns.answers import Answerer
from steppe.model.service import Endpoint
from tests.services.parts import PORT, check, service
from tests.support.cluster import Cluster, free_port, job_text, until

SERVICES = (
    PORT
    + service('tags = ["Main", "r${NOMAD_ALLOC_INDEX}", "v1.2"]')
    + service(check(kind="tcp"), name="sick")
    + service('address = "::1"', name="six")
    + service('address = "db.example"', name="far")
)


def listening(port):
    return f"dns {{\n enabled = true\n port = {port}\n}}\n"


@pytest.fixture(scope="module")
def cluster():
    ports = {"server": free_port(), "n1": free_port()}
    with Cluster(settings=listening(ports["server"])) as cluster:
        cluster.dns = ports
        cluster.add_client("n1", settings=listening(ports["n1"]))
        cluster.put("namespace/team", {"Name": "team"})
        cluster.run(job_text("app", count=2, group=SERVICES))
        cluster.run(job_text("app", job='namespace = "team"', group=PORT + service(name="theirs")))
        until("the services", lambda: len(cluster.get("job/app/services")) == 8)
        until("the other namespace's", lambda: cluster.get("service/theirs?namespace=team"))
        yield cluster


def ask(port, name, kind="A", send=dns.query.udp):
    reply = send(dns.message.make_query(name, kind), "127.0.0.1", timeout=60, port=port)
    return dns.rcode.to_text(reply.rcode()), sorted(str(record) for records in reply.answer for record in records)


def test_routes(cluster):
    assert cluster.get("services?prefix=we") == [
        {"Namespace": "default", "Services": [{"ServiceName": "web", "Tags": ["Main", "r0", "r1", "v1.2"]}]}
    ]
    assert [each["Namespace"] for each in cluster.get("services?namespace=*")] == ["default", "team"]
    assert cluster.get("service/theirs") == cluster.get("service/WEB") == []
    (first,) = cluster.get('service/web?filter="r0"+in+Tags')
    assert len(cluster.get(f"allocation/{first['AllocID']}/services")) == 4
    assert cluster.request("GET", "service/web?per_page=1").headers["X-Nomad-NextToken"]
    assert cluster.request("GET", "job/missing/services").status == 404

    def tried():
        (result,) = cluster.get(f"client/allocation/{first['AllocID']}/checks").values()
        return result["Status"] != "pending" and result

    result = until("the check to run", tried)
    assert (result["Status"], result["Mode"], result["Group"]) == ("failure", "healthiness", "app.g[0]")


def test_choose_is_stable_for_a_key_and_spreads_keys(cluster):
    def chosen(key):
        (only,) = cluster.get(f"service/web?choose=1|{key}")
        return only["ID"]

    picks = [chosen(key) for key in range(30)]
    assert len(set(picks)) == 2
    assert picks == [chosen(key) for key in range(30)]
    for bad in ("1", "x|key", "-1|key", "1|"):
        assert cluster.request("GET", f"service/web?choose={bad}").status == 400


def test_a_deletion_is_an_event(cluster):
    cluster.run(job_text("brief", group=PORT + service(name="brief")))
    (row,) = until("the service", lambda: cluster.get("service/brief"))
    assert cluster.request("DELETE", f"service/brief/{row['ID']}?namespace=team").status == 404
    with cluster.server.open(f"event/stream?topic=Service:brief&index={row['ModifyIndex'] + 1}") as stream:
        cluster.delete(f"service/brief/{row['ID']}")
        event = next(event for line in stream for event in json.loads(line).get("Events", ()))
    assert (event["Type"], event["Payload"]["Service"]["ID"]) == ("ServiceDeregistration", row["ID"])


def test_a_plan_says_what_stands_in_for_consul(cluster):
    def warnings(group="", data="x"):
        template = f'template {{\n destination = "local/x"\n data = {json.dumps(data)}\n}}'
        job = cluster.parse(job_text("new", group=PORT + group, task=template))
        return cluster.put("job/new/plan", {"Job": job})["Warnings"].partition("No Consul is configured")[2]

    assert "go into the built-in catalogue: web" in warnings(service())
    assert "the variable consul/a" in warnings(data='{{ (key "a/b") }}')
    assert "templates read the built-in catalogue" in warnings(data='{{ range service "a" }}{{ end }}')
    assert not warnings(service('provider = "nomad"'), 'key {{ $key := "a key " }}{{ .key }}')


@pytest.mark.parametrize("send", [dns.query.udp, dns.query.tcp])
@pytest.mark.parametrize("agent", ["server", "n1"])
def test_dns(cluster, agent, send):
    ports = [cluster.get(f'service/web?filter="r{index}"+in+Tags')[0]["Port"] for index in range(2)]
    records = [f"1 1 {port} 7f000001.addr.steppe." for port in ports]
    here, none = ("NOERROR", ["127.0.0.1"]), ("NXDOMAIN", [])
    expected = {
        "web.service.steppe A": here,
        "WeB.Service.Consul A": here,
        "main.web.service.dc1.consul A": here,
        "v1.2.web.service.steppe A": here,
        "theirs.service.team.ns.steppe A": here,
        "7f000001.addr.steppe A": here,
        "1.g.app.replica.steppe A": here,
        "web.service.steppe SRV": ("NOERROR", sorted(records)),
        "_web._tcp.service.steppe SRV": ("NOERROR", sorted(records)),
        "r1.web.service.steppe SRV": ("NOERROR", records[1:]),
        "_web._r0.service.steppe SRV": ("NOERROR", records[:1]),
        "six.service.steppe AAAA": ("NOERROR", ["::1"]),
        "far.service.steppe A": ("NOERROR", ["db.example."]),
        "web.service.steppe AAAA": ("NOERROR", []),
        "web.service.steppe TXT": ("NOERROR", []),
        "sick.service.steppe A": none,
        "theirs.service.steppe A": none,
        "other.web.service.steppe A": none,
        "web.service.dc2.consul A": none,
        "2.g.app.replica.steppe A": none,
        "example.com A": ("REFUSED", []),
        "web.service.steppe.example.com A": ("REFUSED", []),
        "n1.node.consul A": ("REFUSED", []),
        ". NS": ("REFUSED", []),
    }
    assert {line: ask(cluster.dns[agent], *line.split(), send) for line in expected} == expected


def test_dns_outlasts_nonsense_and_the_servers(cluster):
    port = cluster.dns["n1"]
    for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
        with socket.socket(type=kind) as sender:
            sender.connect(("127.0.0.1", port))
            sender.send(b"\0\3nonsense")
    assert ask(port, "web.service.steppe") == ("NOERROR", ["127.0.0.1"])
    cluster.server.kill()
    try:
        assert ask(port, "web.service.steppe") == ("NOERROR", ["127.0.0.1"])
        assert ask(port, "never-asked.service.steppe") == ("SERVFAIL", [])
    finally:
        cluster.server.start()
    until("the client to be back", lambda: ask(port, "never-asked.service.steppe")[0] == "NXDOMAIN")


async def many(_):
    odd = [Endpoint(text, 1) for text in ("a b;c", "x" * 300, "é", "fe80::1%lo", "..", "\\", '"(')]
    return odd + [Endpoint(f"10.0.0.{number}", 80, 10**6) for number in range(100)]


async def test_a_long_answer_is_cut_for_udp_and_whole_over_tcp():
    query = dns.message.make_query("web.service.steppe", "SRV").to_wire()
    short, whole = [await Answerer(many).answer(query, over_udp=over_udp) for over_udp in (True, False)]
    assert len(short) <= 512
    assert dns.message.from_wire(short).flags & dns.flags.TC
    assert len(dns.message.from_wire(whole).answer[0]) >= 100


async def test_a_damaged_query_gets_a_reply_or_none():
    async def one(_):
        return [Endpoint("10.0.0.1", 80)]

    rng, answerer = random.Random(7), Answerer(one)
    for _ in range(400):
        wire = bytearray(dns.message.make_query("a.web.service.consul", "SRV", use_edns=rng.choice([0, -1])).to_wire())
        for _ in range(rng.randint(1, 3)):
            wire[rng.randrange(2, len(wire))] = rng.randrange(256)
        reply = await answerer.answer(bytes(wire), over_udp=True)
        assert reply is None or reply[:2] == wire[:2]

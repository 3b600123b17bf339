"""Commands against a real agent."""

import json
import os
import pty
import select
import termios

import pytest

from steppe.cli.completion import candidates
from tests.cli.harness import HOST_VOLUME, QUICK_UPDATE, STEPPE, background, eventually, jobspec, process, steppe
from tests.support import nomad
from tests.support.cluster import Cluster, free_port

TICKING = "seq 1 5000; until [ -e $NOMAD_ALLOC_DIR/go ]; do sleep 0.2; done; echo went; exec sleep 600"


@pytest.fixture
def cli(agent):
    def run(*words, code=0, stdin=""):
        result = steppe(*words, env=agent, stdin=stdin)
        assert result.code == code, result.out + result.err
        return result.out + result.err

    return run


@pytest.fixture(scope="module")
def alloc(agent):
    result = steppe("run", "-", stdin=jobspec("web", group=QUICK_UPDATE, script=TICKING), env=agent)
    assert result.code == 0, result.err
    assert "Deployment completed successfully" in result.out
    eventually(lambda: steppe("logs", "-job", "web", env=agent).out.endswith("5000\n"))
    return json.loads(steppe("job", "allocs", "-json", "web", env=agent).out)[0]["ID"]


def read_until(descriptor, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([descriptor], [], [], 60)[0], seen
        chunk = os.read(descriptor, 1 << 16)
        assert chunk, seen
        seen += chunk
    return seen


def test_a_prefix_of_any_length_finds_an_allocation(cli, alloc):
    for length in (7, 8, 9, 10, 36):
        assert 'Task "work" is "running"' in cli("alloc", "status", alloc[:length])
    assert "web.main[0]" in cli("status", alloc[:8])
    assert "No allocation(s)" in cli("alloc", "status", "zz", code=1)
    assert "put -job before it" in cli("logs", "web", code=1)


def test_a_nodes_name_is_not_mistaken_for_the_start_of_anothers_id():
    with Cluster(client=True) as cluster:
        env, name = {"NOMAD_ADDR": cluster.server.address}, cluster.server.node_id[:4]
        cluster.add_client(name)
        result = steppe("node", "drain", "-enable", "-yes", name, env=env)
        assert result.code == 1 and "names one node and begins the ID of another" in result.err
        assert all(node["SchedulingEligibility"] == "eligible" for node in cluster.get("nodes"))


def test_tail_gives_exactly_the_lines_asked_for(cli, alloc):
    for count in (0, 1, 4000):
        expected = "".join(f"{number}\n" for number in range(5001 - count, 5001))
        assert cli("logs", "-n", count, alloc) == expected
        assert cli("fs", "-n", count, alloc, "alloc/logs/work.stdout.0") == expected


def test_following_prints_what_is_added(agent, cli):
    cli(
        "run", "-", stdin=jobspec("loud", group=QUICK_UPDATE, script="while sleep 0.1; do echo out; echo err >&2; done")
    )
    with (
        background(STEPPE, "logs", "-f", "-job", "loud", env=agent) as logs,
        background(STEPPE, "fs", "-f", "-n=0", "-job", "loud", "alloc/logs/work.stderr.0", env=agent) as file,
    ):
        read_until(logs.stdout.fileno(), b"out\n")
        read_until(logs.stderr.fileno(), b"err\n")
        read_until(file.stdout.fileno(), b"err\n")
    cli("stop", "-purge", "-detach", "loud")


def test_exec_passes_input_and_the_exit_code(agent, alloc):
    data = "line\n" * 100_000
    assert process(STEPPE, "exec", alloc, "/bin/sh", "-c", "cat; echo e >&2; exit 3", env=agent, stdin=data) == (
        3,
        data,
        "e\n",
    )


def test_exec_gives_a_terminal_and_restores_ours(agent, alloc):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    before = termios.tcgetattr(theirs)
    with background(
        STEPPE, "exec", alloc, "/bin/sh", env=agent | {"TERM": "xterm"}, stdin=theirs, stdout=theirs
    ) as child:
        eventually(lambda: termios.tcgetattr(theirs) != before)
        os.write(ours, b"stty size\r")
        read_until(ours, b"31 97")
        os.write(ours, b"~.")
        assert child.wait(60) == 0
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_completion_asks_the_agent(agent, alloc):
    assert candidates(f"steppe job stop -address {agent['NOMAD_ADDR']} we") == ["web"]


def test_the_source_and_variables_are_kept(cli):
    source = jobspec("kept", job='type = "batch"\nparameterized {}')
    cli("run", "-var", "release=9", "-", stdin=source)
    assert cli("inspect", "-hcl", "-with-vars", "kept") == source + '\nrelease = "9"\n'


def test_a_job_that_does_not_fit_is_explained(cli):
    source = jobspec("huge", job='type = "batch"', group="count = 3", memory=9_000_000)
    assert 'Dimension "memory" exhausted on 1 nodes' in cli("run", "-", stdin=source, code=2)
    assert "\nWaiting\nhuge.main[0]" in cli("job", "status", "huge")
    why = cli("job", "why", "huge")
    assert all(part in why for part in ("Nodes Considered: 1", "Nearest Nodes", "Remedy"))
    cli("stop", "-purge", "huge")


def test_a_failed_deployment_fails_the_command(cli):
    group = 'update {\n min_healthy_time = "900ms"\n healthy_deadline = "1s"\n progress_deadline = "1100ms"\n}'
    source = jobspec("broken", group=group, task='kill_timeout = "1s"', script="exit 1")
    assert "ended as failed" in cli("run", "-", stdin=source, code=1)
    cli("stop", "-purge", "broken")


def test_a_sticky_volume_from_plan_to_purge(cli):
    cli("volume", "create", "-", stdin=HOST_VOLUME % "disk")
    source = jobspec("db", group=QUICK_UPDATE + '\nvolume "d" {\n type = "host"\n source = "disk"\n sticky = true\n}')
    node = cli("node", "status", "-quiet")[:8]
    assert f"db.main[0]  main        {node}" in cli("plan", "-", stdin=source, code=1)
    cli("run", "-", stdin=source)
    assert cli("volume", "claim", "list", "-job", "db").split()[-3:] == ["main", "0", node]
    cli("volume", "delete", "-type", "host", "disk", code=1)
    assert "Deleted 1 volume claim" in cli("stop", "-purge", "db")
    eventually(lambda: " running " not in cli("volume", "status", "disk"))
    assert "Successfully deleted" in cli("volume", "delete", "-type", "host", "-force", "disk")


@pytest.mark.parametrize("reschedule", [False, True])
def test_restart_goes_through_every_replica(cli, reschedule):
    name = f"rolling-{reschedule}"
    cli("run", "-", stdin=jobspec(name, group=QUICK_UPDATE + "\ncount = 2"))
    assert "successfully" in cli("job", "restart", "-batch-size=50%", f"-reschedule={reschedule}", name)
    allocs = json.loads(cli("job", "allocs", "-json", name))
    assert len(allocs) == (4 if reschedule else 2)
    if not reschedule:
        restarts = "{{range .}}{{.TaskStates.work.Restarts}}{{end}}"
        eventually(lambda: cli("job", "allocs", "-t", restarts, name) == "11\n")
    cli("stop", "-purge", "-detach", name)


def test_a_drain_is_followed_until_the_node_is_empty():
    with Cluster(client=True) as cluster:
        env = {"NOMAD_ADDR": cluster.server.address}
        steppe("run", "-", stdin=jobspec("moved", group=QUICK_UPDATE), env=env)
        result = steppe("node", "drain", "-enable", "-m", "A new disk", "server", env=env)
        assert [alloc["ClientStatus"] for alloc in cluster.allocs("moved")] == ["complete"]
    assert "Drain complete" in result.out
    assert result.out.endswith("have stopped\n")


def test_the_first_steps_that_the_help_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    http = free_port()
    (tmp_path / "ports.hcl").write_text(
        f"ports {{\n http = {http}\n rpc = {free_port()}\n}}\n"
        'plugin "docker" {\n config {\n endpoint = "unix:///nonexistent/docker.sock"\n }\n}\n'
        'plugin "podman" {\n config {\n socket_path = "unix:///nonexistent/podman.sock"\n }\n}\n'
    )
    env = {"NOMAD_ADDR": f"http://127.0.0.1:{http}"}
    flags = ("-dev", "-config=ports.hcl", "-node=box", "-dc", "lab", "-meta", "rack=r0", "-log-level=error")
    with background(STEPPE, "agent", *flags) as child:
        try:
            eventually(lambda: " ready" in steppe("node", "status", env=env).out)
            assert steppe("node", "status", "-t", "{{.Datacenter}} {{.Meta.rack}}", "box", env=env).out == "lab r0\n"
            steppe("job", "init")
            assert steppe("job", "run", "-detach", "example.nomad.hcl", env=env).code == 0
            eventually(lambda: "Hello from replica 0" in steppe("logs", "-job", "example", env=env).out)
        finally:
            child.terminate()
            assert child.wait(60) == 0


@pytest.mark.nomad
def test_nomads_cli_runs_a_job_on_steppe(agent):
    def real(*words, stdin=""):
        result = process(nomad.binary(), *words, env=agent, stdin=stdin)
        assert (result.code, result.err.strip()) == (0, ""), result.out
        return result.out

    assert "successful" in real("job", "run", "-", stdin=jobspec("real", group=QUICK_UPDATE, script=TICKING))
    assert "running" in real("job", "status", "real")
    alloc = real("job", "allocs", "-t", "{{(index . 0).ID}}", "real").strip()
    assert 'Task "work" is "running"' in real("alloc", "status", alloc[:8])
    eventually(lambda: "Memory Stats" in real("alloc", "status", "-stats", alloc))
    eventually(lambda: real("alloc", "logs", alloc).endswith("5000\n"))
    with background(nomad.binary(), "alloc", "logs", "-f", "-stdout", alloc, env=agent) as following:
        read_until(following.stdout.fileno(), b"4999")
        assert real("alloc", "exec", alloc, "/bin/sh", "-c", "cat; touch $NOMAD_ALLOC_DIR/go", stdin="in") == "in"
        read_until(following.stdout.fileno(), b"went")
    assert " go" in real("alloc", "fs", alloc, "alloc")
    with background(nomad.binary(), "alloc", "fs", "-f", alloc, "alloc/logs/work.stdout.0", env=agent) as following:
        read_until(following.stdout.fileno(), b"went")
    assert "ready" in real("node", "status")
    assert "Host Resource Utilization" in real("node", "status", "-self")
    real("job", "stop", "real")
    assert "(stopped)" in real("job", "status", "real")

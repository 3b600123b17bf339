"""Nomad's CLI and ours, side by side."""

import contextlib
import difflib
import re
import shlex
from string import Template

import pytest

from steppe.cli import catalog
from tests.cli.comparison import CHAPTERS, FILES, LOOKUPS
from tests.cli.harness import eventually, process, steppe
from tests.security.guarded import guarded_cluster
from tests.support import needs, nomad
from tests.support.cluster import end_processes_under, unmount_under

pytestmark = pytest.mark.nomad

# A chapter runs against Steppe unless it is named here.
ON_NOMAD = {"snapshots"}
WITH_ACLS = {"acl", "variables"}

_VARYING = (
    r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[+-]\d\d:\d\d| [+-]\d{4} \w+)",
    r"(\d+(y|mo|d|h|m|s))+ (ago|from now)",
    r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    r"\b[0-9a-f]{8,}\b",
    r"\b\d{10,}\b",
    r"(?<=127\.0\.0\.1:)\d+",
    r"(?<=Index)\"? *[:=] \d+",
)


def comparable(output, row, me):
    if row.until is not None:
        assert row.until in output
        output = output[: output.index(row.until)]
    output = output.replace(me, "ME")
    for pattern in _VARYING:
        output = re.sub(pattern, "*", output)
    lines = (" ".join(line.split()) for line in output.splitlines())
    return [line for line in lines if line and not (row.without and re.search(row.without, line))]


def look_up(name, me, env):
    route, pick = LOOKUPS[name]
    headers = {"X-Nomad-Token": env.get("NOMAD_TOKEN", "")}
    with contextlib.suppress(LookupError, StopIteration, TypeError):
        return pick(nomad.call(env["NOMAD_ADDR"], "GET", route.replace("$me", me), headers=headers))


def play(rows, me, run, env, folder):
    for name, source in FILES.items():
        (folder / name).write_text(source.replace("$me", me))
    for row in rows:
        line = Template(row.line)
        found = {
            name: eventually(lambda n=name: look_up(n, me, env)) for name in LOOKUPS.keys() & line.get_identifiers()
        }
        result = run(*shlex.split(line.substitute(found, me=me)), env=env)
        assert result.code == row.code, f"{me}: {row.line}\n{result.out}\n{result.err}"
        yield row.line, comparable(result.out, row, me)


@pytest.fixture(scope="module")
def nomad_agent(tmp_path_factory):
    settings = "acl {\n enabled = true\n}\nclient {\n cpu_total_compute = 4000\n}"
    home = tmp_path_factory.mktemp("nomad")
    try:
        with nomad.agent(home, settings, client=True) as (address, _):
            env = {"NOMAD_ADDR": address, "NOMAD_TOKEN": nomad.call(address, "PUT", "acl/bootstrap")["SecretID"]}
            eventually(lambda: " ready" in steppe("node", "status", env=env).out)
            yield env
    finally:
        end_processes_under(home)
        unmount_under(home)


@pytest.fixture
def guarded_agent():
    with guarded_cluster() as cluster:
        yield {"NOMAD_ADDR": cluster.server.address, "NOMAD_TOKEN": cluster.root}


def test_the_table_covers_nomads_commands():
    routes = (needs.shared() / "reference" / "nomad-cli-routes.tsv").read_text().splitlines()[1:]
    wanted = {catalog.resolve(route.partition("\t")[0].split())[0] for route in routes}
    assert wanted <= {catalog.resolve(row.line.split())[0] for rows in CHAPTERS.values() for row in rows}


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_both_clis_answer_alike(chapter, request, tmp_path, monkeypatch):
    if chapter == "csi":
        needs.root()
    own = "guarded_agent" if chapter in WITH_ACLS else "agent"
    env = request.getfixturevalue("nomad_agent" if chapter in ON_NOMAD else own)
    monkeypatch.chdir(tmp_path)
    rows = CHAPTERS[chapter]
    theirs = list(play(rows, "yours", lambda *words, env: process(nomad.binary(), *words, env=env), env, tmp_path))
    ours = list(play(rows, "yourz", steppe, env, tmp_path))
    differences = [
        "\n".join(difflib.unified_diff(other, mine, f"nomad {line}", f"steppe {line}", lineterm="", n=1))
        for (line, mine), (_, other) in zip(ours, theirs, strict=True)
    ]
    assert not any(differences), "\n".join(filter(None, differences))

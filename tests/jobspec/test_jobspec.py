import pytest

from steppe.errors import Invalid
from steppe.hcl.legacy import parse_legacy
from steppe.specs.jobspec.parse import parse_jobspec, parse_json_job


def parse(body, top="", **options):
    return parse_jobspec(f'job "j" {{\n{body}\n}}\n{top}', filename="j.hcl", **options)


def test_an_error_shows_its_place_and_a_suggestion():
    with pytest.raises(Invalid) as caught:
        parse("  priorty = 1")
    assert str(caught.value).splitlines() == [
        'j.hcl:2:3: Unsupported argument; "priorty" is not expected here. Did you mean "priority"?',
        "  2 |   priorty = 1",
        "    |   ^^^^^^^",
    ]


def test_flags_win_over_files_and_files_over_the_environment():
    job = parse(
        "datacenters = [var.a, var.b, var.c, var.d]",
        'variables {\na = ""\nb = ""\nc = ""\nd = "default"\n}',
        variables={"a": "flag"},
        var_files=[("v.hcl", 'a = "file"\nb = "file"')],
        environ={f"NOMAD_VAR_{name}": "env" for name in "abc"},
    )
    assert job["Datacenters"] == ["flag", "file", "env", "default"]


def test_files_are_read_only_with_a_base_folder(tmp_path):
    (tmp_path / "a").write_text("text")
    assert parse('name = file("a")', base_dir=tmp_path)["Name"] == "text"
    with pytest.raises(Invalid, match="disabled"):
        parse(f'name = file("{tmp_path}/a")')


def test_a_volume_made_by_the_job():
    job = parse('group "g" {\nvolume "v" {\ncreate {\nplugin_id = "p"\ncapacity_min = "1KiB"\n}\n}\n}')
    assert job["TaskGroups"][0]["Volumes"]["v"]["Create"] == {"PluginID": "p", "CapacityMin": 1024}


def test_nomads_faults_are_not_repeated():
    assert parse('name = "{${X}}"')["Name"] == "{${X}}"
    assert parse("constraint { is_set = true }")["Constraints"][0]["Operand"] == "is_set"
    task = parse('group "g" {\nsecret "a" {}\ntask "t" {\nsecret "b" {}\n}\n}')["TaskGroups"][0]["Tasks"][0]
    assert [secret["Name"] for secret in task["Secrets"]] == ["b", "a"]
    for body in ("affinity { weight = 200 }", 'group "g" {\nvault { nope = 1 }\n}'):
        with pytest.raises(Invalid):
            parse(body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(encoding):
    assert parse_jobspec('job "é" {\r\n\tpriority = 1\r\n}'.encode(encoding), filename="j")["ID"] == "é"


def test_a_comment_hides_nothing_behind_a_lone_carriage_return():
    with pytest.raises(Invalid, match="LF or CRLF"):
        parse_jobspec('job "a" {\n # Urgent.\r priority = 90\n}', filename="j")
    assert parse_legacy('a = 1\r# Note.\rb = "deny"\r', "p").plain() == {"a": 1, "b": "deny"}


def test_json_jobs():
    assert parse_json_job('{"Job": {"ID": "j"}}') == parse_json_job('{"ID": "j"}') == {"ID": "j"}
    with pytest.raises(Invalid, match="-json"):
        parse_jobspec('{"Job": {"ID": "j"}}', filename="j")

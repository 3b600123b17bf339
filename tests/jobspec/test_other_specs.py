import pytest

from steppe.errors import Invalid
from steppe.hcl.legacy import parse_legacy
from steppe.specs.namespace_spec import parse_namespace_spec
from steppe.specs.pool_spec import parse_pool_spec
from steppe.specs.volume_spec import parse_volume_spec


def test_a_csi_volume_in_the_older_forms():
    kind, volume = parse_volume_spec(
        """type = "csi", id = "db[0]", capacity_min = "1GiB", capacity_max = "2G", auto_fence = false
        capability = { access_mode = "single-node-writer" }
        parameters { a.b = true, "mode" = 0755, c = "${attr.x}" }
        topology_request { required { topology { segments { zone = "a" } } } }""",
        "v.hcl",
    )
    assert (kind, volume["ID"], volume["AutoFence"]) == ("csi", "db[0]", False)
    assert (volume["RequestedCapacityMin"], volume["RequestedCapacityMax"]) == (2**30, 2 * 10**9)
    assert volume["RequestedCapabilities"] == [{"AccessMode": "single-node-writer", "AttachmentMode": ""}]
    assert volume["Parameters"] == {"a.b": "1", "mode": "493", "c": "${attr.x}"}
    assert volume["RequestedTopologies"] == {"Required": [{"Segments": {"zone": "a"}}], "Preferred": None}


def test_an_unknown_key_in_a_volume_draws_a_warning(caplog):
    _, volume = parse_volume_spec('type = "host"\ncapacity = "1KiB"\nnode_pol = "a"', "v.hcl")
    assert volume["CapacityBytes"] == 1024
    assert 'v.hcl:3:1: Unsupported argument; "node_pol" is not expected here. Did you mean "node_pool"?' in caplog.text


def test_a_node_pool_is_hcl2():
    pool = parse_pool_spec('node_pool "a" {\ndescription = "${1 + 1}"\nnode_identity_ttl = "1s"\n}', "p.hcl")
    assert (pool["Name"], pool["Description"], pool["NodeIdentityTTL"]) == ("a", "2", "1000000000ns")


def test_a_namespace():
    namespace = parse_namespace_spec('name = "a"\nnode_pool_config { allowed = ["x"] }', "n.hcl")
    assert namespace["NodePoolConfiguration"] == {"Default": "", "Allowed": ["x"], "Denied": None}
    with pytest.raises(Invalid, match='needs "name"'):
        parse_namespace_spec("", "n.hcl")


def test_hcl1_and_json_read_alike():
    wanted = {"a": [{"x": {"n": 1}}, {"y": {}}], "t": "b\n"}
    assert parse_legacy('a "x" { n = 1 }\na y {}\nt = <<-E\n  b\n  E\n', "f").plain() == wanted
    assert parse_legacy('{"a": [{"x": {"n": 1}}, {"y": {}}], "t": "b\\n"}', "f").plain() == wanted


@pytest.mark.parametrize("text", ["a {" * 5000, "a = " + "[" * 5000, "a " * 5000 + "{}", '{"a":' * 5000], ids=len)
def test_deep_files_meet_the_limit(text):
    with pytest.raises(Invalid, match="limit"):
        parse_legacy(text, "f")

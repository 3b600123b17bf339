"""Public jobspecs and small probes, each with the answer that Nomad gave."""

import json

import pytest

from steppe.errors import Invalid
from steppe.specs.jobspec.parse import parse_jobspec
from tests.support import needs

pytestmark = pytest.mark.nomad

# Probes of Nomad's own faults. test_jobspec.py says what Steppe does instead.
DELIBERATELY_DIFFERENT = {"unk_adjacent", "brace_json", "grp_vault_bad", "grp_vault_bad2", "secret", "constraint"}


def canonical(document):
    """Text, so that true and 1 differ."""
    return json.dumps(document, indent=1, sort_keys=True).splitlines()


def test_public_jobspecs_decode_exactly_as_in_nomad():
    answers = sorted((needs.shared() / "samples/jobs").rglob("*.json"))
    assert len(answers) >= 200
    for answer in answers:
        spec = answer.with_suffix("")
        job = parse_jobspec(spec.read_bytes(), filename=spec.name, base_dir=spec.parent)
        assert canonical(job) == canonical(json.loads(answer.read_text())["Job"]), spec.name


def test_probes_agree_with_nomad_except_for_its_faults():
    differing = set()
    for line in (needs.shared() / "samples/hcl-probes.jsonl").read_text().splitlines():
        probe = json.loads(line)
        try:
            job = parse_jobspec(probe["hcl"], filename="p.nomad")
        except Invalid:
            job = None
        if canonical(job) != canonical(probe.get("job")):
            differing.add(probe["name"])
    assert differing == DELIBERATELY_DIFFERENT

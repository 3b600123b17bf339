import copy
import re

import msgspec
import pytest

from steppe.errors import Invalid
from steppe.model.job.changes import same_spec
from steppe.model.job.job import Job
from steppe.model.record import replace
from steppe.specs.job.decode import decode_job
from steppe.specs.job.encode import encode_job
from steppe.specs.job.validate import validate_job
from tests.jobs.edits import SECOND, job_with, table


def test_a_job_survives_its_json_and_its_stored_form():
    for _, edits in table("verdicts.txt"):
        document = job_with(edits)
        untouched = copy.deepcopy(document)
        job = decode_job(document)
        assert document == untouched
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(job), type=Job) == job, edits
        if not validate_job(job).errors:
            assert decode_job(encode_job(job)) == job, edits


def test_outer_policies_are_merged_down():
    edits = 'J.Update={"Canary":2,"MaxParallel":3}; G.Update={"Canary":0}; G.RestartPolicy={"Attempts":7}'
    group = decode_job(job_with(edits + '; T.RestartPolicy={"Delay":1s,"Attempts":null}')).group("g")
    assert (group.update.canary, group.update.max_parallel) == (0, 3)
    assert (group.task("t").restart_policy.attempts, group.task("t").restart_policy.delay_ns) == (7, SECOND)


def test_keys_match_in_any_case_but_map_keys_keep_theirs():
    job = decode_job({"id": "j", "taskgroups": [{"NAME": "g", "meta": {"Key": None}}]}, node_pool="gpu")
    assert (job.name, job.node_pool, job.group("g").meta) == ("j", "gpu", {"Key": ""})


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ('T.Resources.CPU="1"', "Job.TaskGroups[0].Tasks[0].Resources.CPU must be a whole number, not a string"),
        ("G.Count=true", "Count must be a whole number"),
        (f"G.Count={2**63}", "Count is too large"),
        (f"T.Config.n=[{2**64}]", "too large"),
        ("G.Tasks=[null]", "Tasks[0] must be an object, not null"),
        ('J.Meta={"a":1}', "Job.Meta['a'] must be a string"),
        ("T.Config.x=" + "[" * 40 + "]" * 40, "nested more than 32"),
        ('J.Payload="!"', "Payload"),
    ],
)
def test_a_wrong_value_is_named(edits, message):
    with pytest.raises(Invalid, match=re.escape(message)):
        decode_job(job_with(edits))


def test_what_the_server_sets_makes_no_new_version():
    job = decode_job(job_with('G.Scaling={"Max":2}'))
    stored = decode_job(job_with('G.Scaling={"Max":2,"ID":"x","CreateIndex":4}'))
    assert same_spec(job, replace(stored, version=3, stable=True, status="running", submit_time_ns=5))
    assert not same_spec(job, replace(stored, stop=True))

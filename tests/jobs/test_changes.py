import pytest

from steppe.model.job.changes import needs_restart, same_spec
from steppe.specs.job.annotate import annotate
from steppe.specs.job.decode import decode_job
from steppe.specs.job.diff import diff_jobs
from tests.jobs.edits import job_with, table


@pytest.mark.parametrize("row", table("changes.txt"), ids=lambda row: row[2])
def test_an_edit_is_seen_and_its_annotation_tells_the_truth(row):
    effect, before, edit = row[:3]
    old, new = decode_job(job_with(before)), decode_job(job_with(f"{before}; {edit}"))
    assert not same_spec(old, new)
    assert needs_restart(old, new, "g") == (effect == "restart")
    diff = diff_jobs(old, new, True)
    annotate(diff, {"g": {"InPlaceUpdate": 2, "Stop": 0}})
    assert diff["Type"] == "Edited"
    assert diff["TaskGroups"][0]["Updates"] == {"in-place update": 2}
    if (task := diff["TaskGroups"][0]["Tasks"][0])["Type"] == "Edited":
        assert task["Annotations"] == [
            "forces create/destroy update" if effect == "restart" else "forces in-place update"
        ]


def test_any_job_can_be_added_deleted_and_left_alone():
    for _, edits in table("verdicts.txt"):
        job = decode_job(job_with(edits))
        kinds = [diff_jobs(old, new, False)["Type"] for old, new in ((None, job), (job, None), (job, job))]
        assert kinds == ["Added", "Deleted", "None"], edits

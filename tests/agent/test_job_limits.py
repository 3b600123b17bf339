"""An operator may raise the limits on jobs, as well as lower them."""

import pytest

from tests.support.cluster import ApiError, Cluster


def job(priority, count):
    task = {"Name": "t", "Driver": "raw_exec", "Config": {"command": "/bin/true"}}
    group = {"Name": "g", "Count": count, "Tasks": [task]}
    return {"Job": {"ID": "j", "Priority": priority, "Stop": True, "TaskGroups": [group]}}


def test_the_servers_limits_hold_for_validating_and_for_running():
    with Cluster(server="job_max_priority = 200\njob_max_count = 60000") as cluster:
        assert cluster.put("validate/job", job(200, 60_000))["Error"] == ""
        cluster.put("jobs", job(200, 60_000))
        for over, cause in ((job(201, 1), r"between \[1, 200\]"), (job(50, 60_001), "job_max_count")):
            assert cluster.put("validate/job", over)["Error"]
            with pytest.raises(ApiError, match=cause):
                cluster.put("jobs", over)

"""One job that renders every case, and the data that the cases read."""

from pathlib import Path

from tests.support.cluster import until

CASES = [line for line in (Path(__file__).parent / "cases.txt").read_text().splitlines() if not line.startswith("#")]
KEYS = {"app/mode": "fast", "app/blank": "", "app/db/port": "5432", "app/db/host.name": "db.test", "apple": "red"}
VARIABLES = {
    "app/db": {"user": "admin", "password": 'p"<w>', "max-conns": "10", "empty": ""},
    "app/cache": {"size": "1"},
}
ALLOW_EXECUTE_TEMPLATE = 'client {\n template {\n function_denylist = ["plugin", "writeToFile"]\n }\n}\n'


def fill_consul(consul):
    for key, value in KEYS.items():
        consul.call("PUT", f"kv/{key}", value.encode())
    for number, (tag, status) in enumerate([("green", "passing"), ("blue", "passing"), ("blue", "critical")]):
        service = {"ID": f"web-{number}", "Name": "web", "Port": 80 + number, "Tags": ["v1", tag]}
        service |= {"Address": f"10.0.0.{number}" if number else "", "Meta": {"v": str(number)}}
        consul.call("PUT", "agent/service/register", service | {"Check": {"TTL": "1h", "Status": status}})
    until("Consul to list the services", lambda: len(consul.call("GET", "health/checks/web")) == 3)


def _job(name, groups):
    return {"Job": {"ID": name, "Name": name, "Type": "batch", "Meta": {"team": "blue"}, "TaskGroups": groups}}


def _group(name, script, **task):
    resources = {"CPU": 1, "MemoryMB": 10}
    config = {"command": "/bin/sh", "args": ["-c", script]}
    task |= {
        "Name": "t",
        "Driver": "raw_exec",
        "Config": config,
        "Resources": resources,
        "LogConfig": {"Disabled": True},
    }
    policies = {"RestartPolicy": {"Attempts": 0}, "ReschedulePolicy": {"Attempts": 0, "Unlimited": False}}
    return {"Name": name, "Tasks": [task], **policies}


def _cases_group(name, cases):
    templates = [{"EmbeddedTmpl": case, "DestPath": f"local/{CASES.index(case)}"} for case in cases]
    return _group(name, "true", Templates=templates, Env={"GREETING": "hello", "EMPTY": ""})


def render_all(api, alloc_dir, batches):
    """The output of each case, or why its task failed. Each batch of cases is one task."""
    for path, items in VARIABLES.items():
        api("PUT", f"var/{path}", {"Items": items})
    service = {"Name": "api", "Provider": "nomad", "Tags": ["v1", "blue"], "Address": "10.0.0.9"}
    api("PUT", "jobs", _job("api", [_group("g", "exec sleep 300") | {"Services": [service]}]))
    try:
        until("the service", lambda: api("GET", "service/api"))
        api("PUT", "jobs", _job("cases", [_cases_group(f"g{n}", batch) for n, batch in enumerate(batches)]))
        allocs = until("the cases", lambda: _ended(api, "cases", len(batches)))
    finally:
        api("DELETE", "job/api")
        until("the service's task to end", lambda: _ended(api, "api", 1))
    outputs = {}
    for alloc in allocs:
        for case in batches[int(alloc["TaskGroup"][1:])]:
            file = alloc_dir / alloc["ID"] / "t" / "local" / str(CASES.index(case))
            events = [event["DisplayMessage"] for event in alloc["TaskStates"]["t"]["Events"]]
            outputs[case] = file.read_bytes() if alloc["ClientStatus"] == "complete" else events
    return outputs


def _ended(api, job, count):
    allocs = api("GET", f"job/{job}/allocations")
    return sum(alloc["ClientStatus"] in ("complete", "failed") for alloc in allocs) == count and allocs

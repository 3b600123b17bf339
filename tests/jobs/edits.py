"""Jobs written as edits to a small one, such as `J.Type="batch"; T.Resources.CPU=5`.

J is the job, G its group and T its task. S is a service of the group, on a port `p`, and C a TCP check of it. V is a
host volume `v`, and X a template. Each of those last four is added when it is first named. A value is JSON, in which
`5s` is a duration.
"""

import json
import re
from pathlib import Path

SECOND = 10**9


def job_with(edits=""):
    task = {"Name": "t", "Driver": "exec", "Config": {"command": "/bin/true"}}
    job = {"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [task]}]}
    for edit in filter(None, edits.split("; ")):
        path, _, value = edit.partition("=")
        root, *steps, last = path.split(".")
        block = _root(job, root)
        for step in steps:
            block = block[int(step)] if isinstance(block, list) else block.setdefault(step, {})
        block[last] = json.loads(re.sub(r'(?<![\w"])(\d+)s\b', lambda found: str(int(found[1]) * SECOND), value))
    return job


def _root(job, letter):
    if letter == "J":
        return job
    group = job["TaskGroups"][0]
    match letter:
        case "G":
            return group
        case "T":
            return group["Tasks"][0]
        case "S":
            group.setdefault("Networks", [{"DynamicPorts": [{"Label": "p"}]}])
            return group.setdefault("Services", [{"Name": "s", "PortLabel": "p"}])[0]
        case "C":
            check = {"Type": "tcp", "Interval": 5 * SECOND, "Timeout": 2 * SECOND}
            return _root(job, "S").setdefault("Checks", [check])[0]
        case "V":
            return group.setdefault("Volumes", {"v": {"Name": "v", "Type": "host", "Source": "s"}})["v"]
        case "X":
            return _root(job, "T").setdefault("Templates", [{"DestPath": "local/x", "EmbeddedTmpl": "x"}])[0]
    raise ValueError(letter)


def table(name):
    """The rows of a file beside this one, whose columns are parted by ` | `."""
    lines = (Path(__file__).parent / name).read_text().splitlines()
    return [tuple(cell.strip() for cell in line.split(" | ")) for line in lines if line and not line.startswith("#")]

"""Jobs with templates, and what they leave in their folders."""

import json

from tests.support.cluster import until


def template(data, destination="local/out", lines=""):
    """A `template` block. It has no splay unless `lines` gives one."""
    text = json.dumps(data).replace("${", "$${").replace("%{", "%%{")
    splay = "" if "splay" in lines else 'splay = "0s"'
    return f'template {{\n data = {text}\n destination = "{destination}"\n {splay}\n {lines}\n}}\n'


def put(cluster, path, **items):
    cluster.put(f"var/{path}", {"Items": items})


def folder(cluster, alloc):
    return cluster.clients[alloc["NodeName"]].data_dir / "alloc" / alloc["ID"] / "t"


def await_file(cluster, alloc, content, path="local/out"):
    file = folder(cluster, alloc) / path
    try:
        until(f"{path} to hold {content!r}", lambda: file.read_text() == content)
    except TimeoutError as error:
        raise AssertionError(f"{file.exists() and file.read_text()!r}; {messages(cluster, alloc)}") from error


def state(cluster, alloc):
    return (cluster.get(f"allocation/{alloc['ID']}")["TaskStates"] or {}).get("t") or {"Events": [], "Restarts": 0}


def messages(cluster, alloc):
    return [event["DisplayMessage"] for event in state(cluster, alloc)["Events"]]


def await_message(cluster, alloc, part):
    try:
        return until(part, lambda: next((text for text in messages(cluster, alloc) if part in text), None))
    except TimeoutError as error:
        raise AssertionError(messages(cluster, alloc)) from error


def placed(cluster, job, text):
    cluster.run(text)
    return until(f"{job} to be placed", lambda: cluster.allocs(job))[0]


def started(cluster, job, text):
    cluster.run(text)
    return cluster.running(job)[0]

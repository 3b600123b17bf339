"""The scheduler's settings, the root keys, and raw requests."""

import os
import re
import shlex
import stat
import sys
import time
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from steppe.cli import files, lookup, tables, text
from steppe.cli.command import FILTER, FORMATS, VERBOSE, Call, command
from steppe.cli.flags import UsageError, choice, duration, number, option, switch
from steppe.errors import Conflict
from steppe.transport import Document, Transport

_SCHEDULER = "/v1/operator/scheduler/configuration"
# Flag: (field, title, help).
_SWITCHES = {
    "memory-oversubscription": (
        "MemoryOversubscriptionEnabled",
        "Memory Oversubscription",
        "Let tasks use memory up to their memory_max.",
    ),
    "reject-job-registration": (
        "RejectJobRegistration",
        "Reject Job Registration",
        "Take jobs only from management tokens.",
    ),
    "pause-eval-broker": ("PauseEvalBroker", "Pause Eval Broker", "Hold all evaluations back from the scheduler."),
}
_JOB_TYPES = ("System", "Service", "Batch", "SysBatch")


@command("", *FORMATS, doing="querying scheduler configuration")
def get_scheduler(call: Call) -> None:
    reply = call.api.get(_SCHEDULER)
    if call.formatted(reply):
        return
    config = reply["SchedulerConfig"]
    shown = {
        "Scheduler Algorithm": config["SchedulerAlgorithm"],
        **{title: bool(config.get(field)) for field, title, _ in _SWITCHES.values()},
        **{
            f"Preemption {kind} Scheduler": config["PreemptionConfig"][f"{kind}SchedulerEnabled"] for kind in _JOB_TYPES
        },
        "Modify Index": config["ModifyIndex"],
    }
    call.out.say(text.fields(shown))


@command(
    "",
    choice("scheduler-algorithm", ("binpack", "spread"), "Fill few nodes, or spread work over many."),
    *(switch(flag, help) for flag, (_, _, help) in _SWITCHES.items()),
    *(
        switch(f"preempt-{kind}-scheduler", f"Let {kind} jobs evict work of lower priority.")
        for kind in map(str.lower, _JOB_TYPES)
    ),
    number("check-index", "Change the settings only if their modify index is still this."),
    examples=("-scheduler-algorithm spread", "-memory-oversubscription=true -preempt-batch-scheduler=false"),
    doing="setting scheduler configuration",
)
def set_scheduler(call: Call) -> None:
    """Settings that are not given stay as they are. Turn one off with -flag=false."""
    flags, config = call.flags, call.api.get(_SCHEDULER)["SchedulerConfig"]
    config["SchedulerAlgorithm"] = flags.text("scheduler-algorithm", config["SchedulerAlgorithm"])
    config |= {field: flags.on(flag) for flag, (field, _, _) in _SWITCHES.items() if flag in flags}
    for kind in _JOB_TYPES:
        if (flag := f"preempt-{kind.lower()}-scheduler") in flags:
            config["PreemptionConfig"][f"{kind}SchedulerEnabled"] = flags.on(flag)
    index = flags.number("check-index") if "check-index" in flags else config["ModifyIndex"]
    if not call.api.put(_SCHEDULER, config, {"cas": index}).get("Updated"):
        raise Conflict(f"The scheduler's settings are no longer at modify index {index}. Look at them, and try again.")
    call.out.say("Scheduler configuration updated!")


def _keys(call: Call, keys: list[Document]) -> str:
    spec: tables.Columns = {
        "Key": tables.short(call, "KeyID"),
        "State": "State",
        "Create Time": lambda key: text.moment(key.get("CreateTime")),
        "Publish Time": lambda key: text.moment(key.get("PublishTime")),
    }
    return tables.columns(spec, keys)


@command("", VERBOSE, *FORMATS, doing="listing root keys")
def list_keys(call: Call) -> None:
    keys = call.api.get("/v1/operator/keyring/keys") or []
    if not call.formatted(keys):
        call.out.say(_keys(call, keys))


@command(
    "",
    switch("now", "Use the new key at once."),
    duration("prepublish", "Publish the new key now, and use it after this long."),
    switch("full", "Also encrypt all that is stored again, with the new key."),
    VERBOSE,
    examples=("-now -full", "-prepublish 24h"),
    doing="rotating root key",
)
def rotate_key(call: Call) -> None:
    """Publishing first gives services that check workload identities the time to learn the new key."""
    if call.flags.on("now") == ("prepublish" in call.flags):
        raise UsageError("Exactly one of -now and -prepublish must be given")
    publish_ns = time.time_ns() + call.flags.duration_ns("prepublish") if "prepublish" in call.flags else None
    reply = call.api.put(
        "/v1/operator/keyring/rotate", None, {"full": call.flags.on("full") or None, "publish_time": publish_ns}
    )
    call.out.say(_keys(call, [reply["Key"]]))


@command(
    "<key-id>",
    switch("force", "Remove the key even though identities that it signed may be in use."),
    examples=("9bbc7f7a",),
    doing="removing root key",
)
def remove_key(call: Call) -> None:
    keys = call.api.get("/v1/operator/keyring/keys") or []
    key_id = lookup.only("key", call.args[0], keys, lambda found: _keys(call, list(found)), key="KeyID")["KeyID"]
    call.api.delete(f"/v1/operator/keyring/key/{key_id}", {"force": call.flags.on("force") or None})
    call.out.say(f"removed encryption key {key_id}")


def _piped_body() -> bytes:
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return files.read_bytes("-") if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else b""


def _headers(call: Call) -> dict[str, str]:
    found = [re.fullmatch(r"([\w-]+):\s*([ -~]*)", header, re.ASCII) for header in call.flags.texts("H")]
    if not all(found):
        raise UsageError("-H must have the form 'Name: value', in printable ASCII")
    return {header[1]: header[2] for header in found if header}


@command(
    "<path>",
    option("X", "METHOD", "The method. Default: POST if a body is piped in, else GET."),
    option("H", "'NAME: VALUE'", "A header. May be repeated."),
    FILTER,
    switch("dryrun", "Print a curl command, and send nothing."),
    switch("verbose", "Print the reply's status and headers to standard error."),
    examples=("/v1/jobs", "-X PUT /v1/system/gc", "/v1/jobs < job.json"),
    doing="performing request",
)
def api(call: Call) -> None:
    """Uses the address, token and certificates that other commands use. Standard input, if redirected, is the
    body. The reply's body is printed as it comes, whatever its status."""
    url = urlsplit(call.args[0])
    transport = (
        Transport(call.api.settings._replace(address=f"{url.scheme}://{url.netloc}")) if url.scheme else call.api
    )
    given = parse_qsl(url.query, keep_blank_values=True)
    defaults = {"filter": call.flags.text("filter")} | {key: "" for key, _ in given}
    target = transport.target(quote("/" + url.path.lstrip("/"), safe="/%:@"), defaults)
    if given:
        target += ("&" if "?" in target else "?") + urlencode(given)
    headers, body = _headers(call), b"" if call.flags.text("X") == "GET" else _piped_body()
    method = call.flags.text("X", "POST" if body else "GET").upper()
    if not (method.isascii() and method.isalpha()):
        raise UsageError(f'-X must be a method such as PUT, not "{method}"')
    if call.flags.on("dryrun"):
        call.out.say(_curl(transport, method, target, headers, bool(body)))
        return
    with transport.open(method, target, body or None, headers, timeout_s=None, check=False) as response:
        if call.verbose:
            call.out.note(
                "\n".join(
                    [f"* {response.status} {response.reason}", *(f"< {k}: {v}" for k, v in response.getheaders())]
                )
            )
        for chunk in transport.chunks(response):
            call.out.raw(chunk)


def _curl(transport: Transport, method: str, target: str, headers: dict[str, str], has_body: bool) -> str:
    settings = transport.settings
    options = {
        "-X": method,
        "--data-binary": "@-" * has_body,
        "--unix-socket": transport.socket_path,
        "--cacert": settings.ca_cert,
        "--capath": settings.ca_path,
        "--cert": settings.client_cert,
        "--key": settings.client_key,
    }
    parts = [shlex.join(pair) for pair in options.items() if pair[1]] + ["--insecure"] * settings.tls_skip_verify
    parts += [shlex.join(["-H", f"{name}: {value}"]) for name, value in headers.items()]
    if settings.token:
        parts.append('-H "X-Nomad-Token: ${NOMAD_TOKEN}"')
    url = f"{'https' if transport.tls else 'http'}://{transport.host}{target}"
    return " \\\n  ".join(["curl", *parts, shlex.quote(url)])

"""`alloc logs` and `alloc fs`."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator

from steppe.cli import frames, lookup, tables, text
from steppe.cli.command import VERBOSE, Call, command
from steppe.cli.flags import UsageError, number, option, switch
from steppe.transport import Document, Query, Transport

DEFAULT_LINES = 10
_FIRST_GUESS_BYTES = 1 << 14
_MAX_TAIL_BYTES = 1 << 28

_FLAGS = (
    switch("job", "Take the first argument as a job, and use one of its allocations."),
    option("group", "NAME", "With -job, use an allocation of this group."),
    switch("f", "Keep printing what is added."),
    switch("tail", "Start near the end: by default, at the last 10 lines."),
    number("n", "Start at the last N lines."),
    number("c", "Start at the last N bytes."),
    VERBOSE,
)

# Reads from so many bytes before the end (None: from the start), and goes on following or not.
Reader = Callable[[int | None, bool], Iterable[bytes]]


def _bytes_in_last_lines(read: Reader, count: int) -> int:
    window = _FIRST_GUESS_BYTES
    while True:
        data = b"".join(read(window, False))
        parts = data.removesuffix(b"\n").rsplit(b"\n", count)
        if len(parts) > count:
            return len(data) - len(parts[0]) - 1
        if len(data) < window or window >= _MAX_TAIL_BYTES:
            return len(data)
        window *= 8


def _wanted(call: Call, read: Reader, *, from_end: bool = False) -> Iterable[bytes]:
    """The part that -tail, -n, -c and -f ask for."""
    flags = call.flags
    flags.exclusive("n", "c")
    lines, offset = flags.number("n"), flags.number("c")
    if (lines or 0) < 0 or (offset or 0) < 0:
        raise UsageError("-n and -c cannot be negative")
    if offset is None and (lines is not None or flags.on("tail")):
        offset = 0 if lines == 0 else _bytes_in_last_lines(read, lines or DEFAULT_LINES)
    if offset is None and from_end:
        offset = 0
    return () if offset == 0 and not flags.on("f") else read(offset, flags.on("f"))


def _position(offset: int | None) -> Query:
    return {"origin": "start" if offset is None else "end", "offset": offset or 0}


@command(
    "<allocation> [<task>]",
    switch("stdout", "Print standard output. This is the default."),
    switch("stderr", "Print standard error."),
    option("task", "NAME", "The task, if the allocation has several."),
    *_FLAGS,
    examples=("c62ca920", "-stderr -tail -n 50 c62ca920 nginx", "-f -job web"),
    doing="reading logs",
)
def logs(call: Call) -> None:
    """With -f alone, new output of both streams is followed."""
    flags, name = call.flags, lookup.task_argument(call)
    flags.exclusive("stdout", "stderr")
    alloc = lookup.allocation_or_job(call, name)
    query = {"namespace": alloc["Namespace"], "task": lookup.task(alloc, name)}

    def reader(stream: str) -> Reader:
        api, path = Transport(call.api.settings), f"/v1/client/fs/logs/{alloc['ID']}"
        return lambda offset, follow: frames.payloads(
            api.stream(path, {**query, "type": stream, "follow": follow, **_position(offset)})
        )

    if flags.on("f") and not any(flag in flags for flag in ("stdout", "stderr", "tail", "n", "c")):
        sources = [_wanted(call, reader(stream), from_end=True) for stream in ("stdout", "stderr")]
        for position, data in _merged(sources):
            call.out.raw(data, to_stderr=bool(position))
        return
    for data in _wanted(call, reader("stderr" if flags.on("stderr") else "stdout")):
        call.out.raw(data)


def _merged(sources: list[Iterable[bytes]]) -> Iterator[tuple[int, bytes]]:
    arrivals: queue.Queue[tuple[int, bytes] | Exception | None] = queue.Queue(maxsize=16)

    def pump(position: int) -> None:
        try:
            for data in sources[position]:
                arrivals.put((position, data))
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    for position in range(len(sources)):
        threading.Thread(target=pump, args=(position,), daemon=True).start()
    for _ in sources:
        while (arrival := arrivals.get()) is not None:
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival


def _listing(call: Call, entries: list[Document], *, content_type: bool = False) -> str:
    spec: tables.Columns = {
        "Mode": "FileMode",
        "Size": "Size" if call.flags.on("H") else lambda entry: text.size(entry["Size"]),
        "Modified Time": lambda entry: text.stamp(entry["ModTime"]),
        "Content Type": "ContentType" if content_type else None,
        "Name": lambda entry: entry["Name"] + "/" * entry["IsDir"],
    }
    return tables.columns(spec, entries)


@command(
    "<allocation> [<path>]",
    switch("stat", "Describe the file, and do not print it."),
    switch("H", "Give sizes in bytes."),
    *_FLAGS,
    examples=("c62ca920", "c62ca920 nginx/local/nginx.conf", "-f -job web alloc/data/access.log"),
    doing="reading file",
)
def files(call: Call) -> None:
    """Lists a folder, or prints a file. Paths start at the allocation's folder."""
    alloc = lookup.allocation_or_job(call)
    query = {"namespace": alloc["Namespace"], "path": call.arg(1, "/")}

    def route(name: str) -> str:
        return f"/v1/client/fs/{name}/{alloc['ID']}"

    def read(offset: int | None, follow: bool) -> Iterable[bytes]:
        start = max(entry["Size"] - offset, 0) if offset is not None else 0
        if follow:
            return frames.payloads(call.api.stream(route("stream"), {**query, "origin": "start", "offset": start}))
        if not start:
            return call.api.stream(route("cat"), query)
        return call.api.stream(route("readat"), {**query, "offset": start, "limit": offset})

    entry = call.api.get(route("stat"), query)
    if call.flags.on("stat"):
        call.out.say(_listing(call, [entry], content_type=True))
    elif entry["IsDir"]:
        call.out.say(_listing(call, call.api.get(route("ls"), query) or []))
    else:
        for data in _wanted(call, read):
            call.out.raw(data)

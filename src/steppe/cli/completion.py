"""Shell completion. The shell runs `steppe` with the line so far in COMP_LINE, and reads one word a line."""

import glob
import os

from steppe.cli import catalog
from steppe.cli.command import Call, Command
from steppe.cli.console import Console
from steppe.cli.flags import Kind, parse
from steppe.errors import SteppeError

_ZSH = """(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
_steppe() {
  local -a found=(${(f)"$(COMP_LINE="${(j: :)words[1,CURRENT]}" steppe)"})
  compadd -S '' -- ${(M)found:#*/}
  compadd -- ${found:#*/}
}
compdef _steppe steppe"""
SCRIPTS = {
    "bash": "complete -o filenames -C steppe steppe",
    "zsh": _ZSH,
    "fish": "complete -c steppe -f -a '(env COMP_LINE=(commandline -cp) steppe)'",
}
LOOKUP_TIMEOUT_S = 2

# What an argument's name lists: the route, and the field that names each entry.
_SOURCES = {
    "job": ("/v1/jobs", "ID"),
    "allocation": ("/v1/allocations", "ID"),
    "node": ("/v1/nodes", "ID"),
    "evaluation": ("/v1/evaluations", "ID"),
    "deployment": ("/v1/deployments", "ID"),
    "namespace": ("/v1/namespaces", "Name"),
    "pool": ("/v1/node/pools", "Name"),
    "variable": ("/v1/vars", "Path"),
}


def candidates(line: str) -> list[str]:
    *before, partial = [*line.split(), ""] if line.endswith(" ") else line.split()
    name, rest = catalog.resolve(before[1:])
    if name in catalog.COMMANDS:
        try:
            found = _for_command(name, catalog.load(name), rest, partial)
        except (SteppeError, ValueError):
            found = []  # A half-typed line, or an agent out of reach, is no reason to print at the prompt.
    else:
        aliases = [] if name else [alias for alias in catalog.ALIASES if "-" not in alias]
        found = [] if rest else [*catalog.children(name), *aliases]
    return sorted(word for word in found if word.startswith(partial) and word.isprintable())


def _for_command(name: str, command: Command, before: list[str], partial: str) -> list[str]:
    if partial.startswith("-"):
        return [f"-{flag.name}" for flag in command.all_flags]
    for flag in command.all_flags:
        if before and before[-1] == f"-{flag.name}" and flag.kind is not Kind.SWITCH:
            return list(flag.choices) or _paths(partial)
    flags, args = parse(before, command.all_flags, flags_first=command.flags_first)
    wanted = [word.strip("[<>].") for word in command.arguments.split()]
    if len(args) >= len(wanted) and "..." not in command.arguments:
        return []
    kind = wanted[min(len(args), len(wanted) - 1)]
    if kind == "allocation" and "job" in flags:
        kind = "job"
    if kind not in _SOURCES:
        return _paths(partial)
    return _from_cluster(Call(name, flags, args, Console()), *_SOURCES[kind])


def _from_cluster(call: Call, path: str, field: str) -> list[str]:
    import json

    with call.api.open("GET", call.api.target(path), timeout_s=LOOKUP_TIMEOUT_S) as response:
        return [entry[field] for entry in json.loads(b"".join(call.api.chunks(response))) or ()]


def _paths(partial: str) -> list[str]:
    return [path + "/" * os.path.isdir(path) for path in glob.glob(glob.escape(partial) + "*")]

"""Help pages, made from the catalog and from each command's declaration."""

import textwrap
from collections.abc import Iterable, Mapping

from steppe.cli import catalog
from steppe.cli.command import COLOR, CONNECTION, Command
from steppe.cli.flags import Flag

WIDTH = 100
_COMMON = ("run", "plan", "status", "why", "logs", "exec", "stop")
_FIRST_STEPS = """First steps:
  steppe agent -dev              # a whole cluster in one process; leave it running
  steppe job init                # writes example.nomad.hcl
  steppe job run example.nomad.hcl"""


def _listing(title: str, entries: Mapping[str, str]) -> str:
    width = max(map(len, entries)) + 2
    lines = (
        textwrap.fill(
            summary,
            WIDTH,
            initial_indent=f"  {name:{width}}",
            subsequent_indent=" " * (width + 2),
            break_on_hyphens=False,
        )
        for name, summary in entries.items()
    )
    return "\n".join([f"{title}:", *lines])


def _options(title: str, flags: Iterable[Flag]) -> str:
    entries = {f"-{flag.name}{'=' * bool(flag.placeholder)}{flag.placeholder}": flag.help for flag in flags}
    return _listing(title, entries) if entries else ""


def group_help(group: str) -> str:
    commands = catalog.children(group)
    prefix = f"steppe {group}".rstrip()
    parts = [f"Usage: {prefix} <command> [options] [arguments]"]
    if group:
        parts += [f"  {catalog.GROUPS[group]}.", _listing("Commands", commands)]
    else:
        common = {word: catalog.COMMANDS[catalog.ALIASES.get(word, word)][1] for word in _COMMON}
        others = {word: summary for word, summary in commands.items() if word not in common}
        parts += [_listing("Common commands", common), _listing("Other commands", others), _FIRST_STEPS]
    return "\n\n".join([*parts, f"For a command's options and examples, run '{prefix} <command> -help'."])


def command_help(name: str, command: Command) -> str:
    prose = [f"{catalog.COMMANDS[name][1]}.", *(command.handler.__doc__ or "").split("\n\n")]
    examples = [f"  steppe {name} {example}".rstrip() for example in command.examples or ("",)]
    parts = [
        f"Usage: steppe {name} [options] {command.arguments}".rstrip(),
        *(
            textwrap.indent(textwrap.fill(" ".join(part.split()), WIDTH - 2, break_on_hyphens=False), "  ")
            for part in prose
        ),
        _options("Options", command.flags),
        "\n".join(["Examples:", *examples]),
        _options("General options", COLOR if command.local else (*CONNECTION, *COLOR)),
    ]
    return "\n\n".join(filter(None, parts))

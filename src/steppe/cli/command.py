"""What a command is, and what it is given when it runs."""

import functools
import json
import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from steppe.cli import text
from steppe.cli.console import Console
from steppe.cli.flags import Flag, Flags, UsageError, number, option, switch

if TYPE_CHECKING:
    from steppe.transport import Document, Query, Transport

CONNECTION = (
    option("address", "URL", "The agent: http://, https:// or unix://. Default: NOMAD_ADDR or http://127.0.0.1:4646."),
    option("namespace", "NAME", "The namespace, or * for all where that makes sense. Default: NOMAD_NAMESPACE."),
    option("region", "NAME", "The region. Default: NOMAD_REGION."),
    option("token", "SECRET", "The secret ID of an ACL token. Default: NOMAD_TOKEN."),
    option("ca-cert", "FILE", "The authority that signed the agent's certificate. Default: NOMAD_CACERT."),
    option("ca-path", "DIR", "A folder of such authorities. Default: NOMAD_CAPATH."),
    option("client-cert", "FILE", "The certificate to present. Default: NOMAD_CLIENT_CERT."),
    option("client-key", "FILE", "The key of that certificate. Default: NOMAD_CLIENT_KEY."),
    option("tls-server-name", "NAME", "The name to expect in the agent's certificate. Default: NOMAD_TLS_SERVER_NAME."),
    switch("tls-skip-verify", "Accept any certificate from the agent. Default: NOMAD_SKIP_VERIFY."),
)
COLOR = (
    switch("no-color", "Print no colour. NO_COLOR and NOMAD_CLI_NO_COLOR do the same."),
    switch("force-color", "Print colour even into a pipe."),
)
HELP = (switch("h", ""), switch("help", ""))

VERBOSE = switch("verbose", "Show whole IDs and more detail.")
DETACH = switch("detach", "Return at once, and do not follow the evaluation.")
UI = switch("ui", "Also open the matching page of the web UI in a browser.")
FORMATS = (switch("json", "Print JSON."), option("t", "TEMPLATE", "Print through a Go template."))
FILTER = option("filter", "EXPRESSION", "List only what matches the expression.")
PAGES = (
    FILTER,
    number("per-page", "List at most this many."),
    option("page-token", "TOKEN", "Go on from where an earlier page ended."),
)


class Call:
    """One run of a command."""

    def __init__(self, name: str, flags: Flags, args: list[str], out: Console) -> None:
        self.name = name
        self.flags = flags
        self.args = args
        self.out = out
        self.verbose = flags.on("verbose")

    @functools.cached_property
    def api(self) -> "Transport":
        from steppe.transport import Settings, Transport

        settings = Settings.from_environment()
        given: dict[str, Any] = {
            flag.name.replace("-", "_"): self.flags.text(flag.name) for flag in CONNECTION if self.flags.text(flag.name)
        }
        given["tls_skip_verify"] = self.flags.on("tls-skip-verify", settings.tls_skip_verify)
        return Transport(settings._replace(**given))

    def arg(self, position: int, default: str = "") -> str:
        return self.args[position] if position < len(self.args) else default

    def short(self, full_id: str | None) -> str:
        return (full_id or "") if self.verbose else (full_id or "")[:8]

    def when(self, ns: int | None) -> str:
        return text.moment(ns) if self.verbose else text.age(ns)

    @property
    def wants_data(self) -> bool:
        return self.flags.on("json") or "t" in self.flags

    def formatted(self, data: object) -> bool:
        """Prints `data` if -json or -t asks for it, and says whether it did."""
        if "t" in self.flags:
            self.print_template(self.flags.text("t"), data)
        elif self.flags.on("json"):
            self.print_json(data)
        return self.wants_data

    def print_json(self, data: object) -> None:
        self.out.say(json.dumps(data, indent=4, sort_keys=True, ensure_ascii=False))

    def print_template(self, template: str, data: object) -> None:
        from steppe.specs.gotemplate import general_functions, render

        self.out.content(render(template, data, functions=general_functions()) + "\n")

    def page(self, path: str, query: "Query | None" = None) -> "tuple[list[Document], str]":
        """A list as -filter, -per-page and -page-token ask for it, and the token of the next page."""
        paging = {
            "filter": self.flags.text("filter"),
            "per_page": self.flags.number("per-page"),
            "next_token": self.flags.text("page-token"),
        }
        reply = self.api.call("GET", path, query={**(query or {}), **paging})
        return reply.body or [], reply.headers.get("X-Nomad-NextToken", "")

    def offer_next_page(self, token: str) -> None:
        if not token:
            return
        shown = [flag for flag in self.flags.names() if flag not in ("page-token", "token", "secret")]
        words = [f"-{flag}={value}" for flag in shown for value in self.flags.texts(flag)]
        line = shlex.join(["steppe", *self.name.split(), *words, f"-page-token={token}", *self.args])
        (self.out.note if self.wants_data else self.out.say)(
            f"\nResults have been paginated. To get the next page run:\n\n{line}"
        )

    def open_ui(self, page: str) -> None:
        if self.flags.on("ui"):
            import webbrowser

            url = f"{self.api.address}/ui/{page}"
            self.out.note(f"==> Web UI: {url}")
            webbrowser.open(url)


Handler = Callable[[Call], int | None]


class Command(NamedTuple):
    handler: Handler
    arguments: str
    flags: tuple[Flag, ...]
    examples: tuple[str, ...]
    doing: str
    local: bool
    flags_first: bool
    error_code: int

    @property
    def all_flags(self) -> tuple[Flag, ...]:
        return (*(() if self.local else CONNECTION), *COLOR, *HELP, *self.flags)

    def check_arguments(self, given: Sequence[str]) -> None:
        wanted = self.arguments.split()
        least = sum(not word.startswith("[") for word in wanted)
        if len(given) < least or (len(given) > len(wanted) and "..." not in self.arguments):
            raise UsageError(f"This command takes {self.arguments or 'no arguments'}, and was given {len(given)}")
        if "" in given[:least]:
            raise UsageError(f"This command takes {self.arguments}, and was given an empty argument")


def command(
    arguments: str = "",
    *flags: Flag,
    examples: Sequence[str] = (),
    doing: str = "",
    local: bool = False,
    flags_first: bool = False,
    error_code: int = 1,
) -> Callable[[Handler], Command]:
    """Declares a command. Its function's docstring is the body of its help, and returns its exit code or None.

    `arguments` is like `<job> [<group>]` or `<file>...`, and is enforced. `examples` follow the command's name.
    `doing` completes "Error ...:" when the agent refuses. A `local` command talks to no agent.
    """
    return lambda handler: Command(handler, arguments, flags, tuple(examples), doing, local, flags_first, error_code)

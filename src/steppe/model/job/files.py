"""Files that are put in a task's directory before it starts."""

from msgspec import field

from steppe.model.job.block import Block
from steppe.model.record import SECOND_NS


class Artifact(Block, frozen=True):
    getter_source: str = ""
    getter_options: dict[str, str] = field(default_factory=dict)
    getter_headers: dict[str, str] = field(default_factory=dict)
    getter_mode: str = "any"
    getter_insecure: bool = False
    relative_dest: str = "local/"
    chown: bool = False


class ChangeScript(Block, frozen=True):
    command: str = ""
    args: tuple[str, ...] = ()
    timeout_ns: int = 5 * SECOND_NS
    fail_on_error: bool = False
    run_on_first_render: bool = False


class Wait(Block, frozen=True):
    min_ns: int | None = None
    max_ns: int | None = None


class Template(Block, frozen=True):
    source_path: str = ""
    dest_path: str = ""
    embedded_tmpl: str = ""
    change_mode: str = "restart"
    change_signal: str = ""
    change_script: ChangeScript | None = None
    once: bool = False
    splay_ns: int = 5 * SECOND_NS
    perms: str = "0644"
    uid: int | None = None
    gid: int | None = None
    left_delim: str = "{{"
    right_delim: str = "}}"
    envvars: bool = False
    vault_grace_ns: int = 0
    wait: Wait | None = None
    err_missing_key: bool = False


class DispatchPayload(Block, frozen=True):
    file: str = ""

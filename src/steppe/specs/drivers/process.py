"""The `config` blocks of the drivers that run a command from the host."""

from typing import Literal

from steppe.model.record import Record


class RawExecConfig(Record, frozen=True):
    command: str
    args: tuple[str, ...] = ()
    work_dir: str = ""
    oom_score_adj: int = 0
    denied_envvars: tuple[str, ...] = ()


class ExecConfig(Record, frozen=True):
    """An empty `pid_mode` or `ipc_mode` means the client's default."""

    command: str
    args: tuple[str, ...] = ()
    work_dir: str = ""
    pid_mode: Literal["", "private", "host"] = ""
    ipc_mode: Literal["", "private", "host"] = ""
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()

"""Tokens in a task's folder."""

import os

from steppe.client.beneath import write_beneath
from steppe.client.hooks import TaskContext
from steppe.client.steps.files import user_ids


def file_owner(task: TaskContext) -> tuple[int, int]:
    """The task's user, where that is known and the agent can give files away."""
    return (user_ids(task) if os.geteuid() == 0 else None) or (-1, -1)


def write_token(task: TaskContext, path: str, token: str) -> None:
    """Only an image knows its user, so there the file is open to all who can enter the folder."""
    mode = 0o644 if user_ids(task) is None else 0o600
    write_beneath(task.folder.root, path, token.encode(), mode, file_owner(task))

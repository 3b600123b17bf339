"""A task that was adopted in an outage runs while `${secret...}` is unknown here. Only what uses one waits for it."""

import re

import msgspec

from steppe.client.hooks import TaskContext

SECRET_REFERENCE = re.compile(r"\$\{\s*secret\.")


async def await_secrets(task: TaskContext, part: object) -> None:
    """Returns once `part` of the jobspec can be interpolated in full."""

    def lacks_one() -> bool:
        return bool(SECRET_REFERENCE.search(repr(task.env().interpolate_all(msgspec.to_builtins(part)))))

    await task.env_changes.until(lambda: not (task.secrets_unread and lacks_one()))

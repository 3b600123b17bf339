"""A task's environment as its templates see it. Its tokens are data like any other: a new one is rendered."""

from dataclasses import dataclass
from typing import Final

from steppe.client.credentials.unread_secrets import SECRET_REFERENCE
from steppe.client.environment import TaskEnv
from steppe.client.hooks import TaskContext
from steppe.client.stores import needs
from steppe.client.stores.reading import Reading

FROM_TEMPLATES: Final = "templates"  # Their key in a task's `extra_env`.


@dataclass(frozen=True)
class LiveEnv:
    """One moment's, so that it may be used from a thread."""

    env: TaskEnv
    tokens: tuple[str, ...]
    secrets_unread: bool
    made_from: tuple[object, ...]

    @classmethod
    def of(cls, task: TaskContext, last: "LiveEnv | None") -> "LiveEnv":
        """Without what the templates themselves add, or one could feed on its own output."""
        own = task.extra_env.pop(FROM_TEMPLATES, None)
        try:
            made_from = (dict(task.extra_env), task.secrets_unread, task.owner.client.node, task.owner.alloc)
            if last is not None and last.made_from == made_from:
                return last
            tokens = (value for added in task.extra_env.values() for name, value in added.items() if "_TOKEN" in name)
            return cls(task.env(), tuple(tokens), task.secrets_unread, made_from)
        finally:
            if own is not None:
                task.extra_env[FROM_TEMPLATES] = own

    def lookup(self, name: str, reading: Reading) -> str | None:
        """It goes by the value, since the task's `env` block may have put a token or a secret under any name."""
        value = self.env.lookup(name)
        if self.secrets_unread and (name.startswith("secret.") or SECRET_REFERENCE.search(value or "")):
            reading.missing.append("the task's secret blocks")
        elif value and any(token in value for token in self.tokens):
            reading.seen["env", name] = value
            reading.secrets.append(self.tokens)
        else:
            return value
        reading.asked.add(needs.Environment(reading.settings.nomad_retry, reading.task))
        return value

"""What the functions of the template that is being rendered work on.

A compiled template is shared by every task that has the same text, so its functions cannot be bound to one task.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Final

from steppe.client.stores.reading import Reading
from steppe.client.templates.live_env import LiveEnv
from steppe.client.templates.places import Places


@dataclass
class Scope:
    reading: Reading
    env: LiveEnv
    places: Places
    strict: bool  # Whether a missing key is an error.
    render_part: Callable[[str, object], str]
    scratch: dict[str, Any] = field(default_factory=dict)
    parts_rendered: int = 0


SCOPE: Final = ContextVar[Scope]("template scope")

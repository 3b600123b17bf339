"""What the routes need of the agent that serves them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from steppe.api.permissions import Authoriser, OpenAccess
from steppe.specs.agent_config import AgentConfig

if TYPE_CHECKING:
    from steppe.server.server import Server


@dataclass
class Host:
    config: AgentConfig
    server: Server | None = None
    authoriser: Authoriser = field(default_factory=OpenAccess)

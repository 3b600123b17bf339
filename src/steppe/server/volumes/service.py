"""The volumes of a server."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steppe.server.server import Server


class Volumes:
    def __init__(self, server: Server) -> None:
        self._server = server

    async def lead(self) -> None:
        await asyncio.Event().wait()

"""Replaces the whole state with a snapshot's, in one transaction."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import IO, TYPE_CHECKING

from steppe.errors import Invalid, Unavailable
from steppe.model.record import replace
from steppe.model.volume_attachment import Attachment
from steppe.server.snapshots.archive import read_archive
from steppe.state.difference import transaction_at
from steppe.state.snapshot import Snapshot
from steppe.state.variables import KEYS
from steppe.state.volumes import ATTACHMENTS, CSI_VOLUMES

if TYPE_CHECKING:
    from steppe.server.server import Server

log = logging.getLogger(__name__)

# Clients ignore a server whose index is below one that they have seen, and the cluster that they saw it in may be
# gone. So a restore takes its index from the clock, at a rate that no cluster's writes keep up with.
NS_PER_INDEX = 100_000
READY_WITHIN_S = 30


async def restore(server: Server, file: IO[bytes]) -> int:
    """Returns the new index."""
    saved = await asyncio.to_thread(read_archive, file)
    try:
        server.keyring.check(saved)
    except Unavailable as error:
        raise Invalid(f"the snapshot could not be decrypted, so nothing was restored: {error}") from None
    above_index = max(saved.index, server.sources.now_ns() // NS_PER_INDEX)
    index = await server.store.replace_all(lambda present: _with_attachments_of(present, saved), above_index)
    log.warning("restored the snapshot of index %d; the index is now %d", saved.index, index)
    server.clients.ask_to_register_again()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(server.ready(), READY_WITHIN_S)
    return index


def _with_attachments_of(present: Snapshot, saved: Snapshot) -> Snapshot:
    """Attachments say where disks really are, and a restore moves no disk. Forgetting one would allow two writers."""
    ended = [
        link.key
        for link in saved.rows(ATTACHMENTS)
        if present.get(CSI_VOLUMES, link.volume_key) is not None and present.get(ATTACHMENTS, link.key) is None
    ]
    tx = transaction_at(saved, saved.index + 1)
    tx.replay(ATTACHMENTS, [_readable_in(saved, link) for link in present.rows(ATTACHMENTS)], ended)
    return tx.finish()[0]


def _readable_in(saved: Snapshot, link: Attachment) -> Attachment:
    """Its mount flags may be sealed under a key that is newer than the snapshot."""
    if link.sealed_flags is None or saved.get(KEYS, link.sealed_flags.key_id) is not None:
        return link
    volume = saved.get(CSI_VOLUMES, link.volume_key)
    return replace(link, sealed_flags=volume.sealed_flags if volume else None)

"""Scheduled snapshots. Each server saves its own, so that the loss of one machine loses no backup."""

import asyncio
import logging
import os
import re
from datetime import UTC, datetime
from pathlib import Path

from steppe.model.record import SECOND_NS
from steppe.server.snapshots.archive import write_archive
from steppe.server.store import Store
from steppe.specs.agent_config import SnapshotSchedule
from steppe.state.snapshot import Snapshot

log = logging.getLogger(__name__)

RETRY_S = 60
_NAME = re.compile(r"steppe-(\d{8}T\d{6}Z)-(\d+)\.snap")
_TIME = "%Y%m%dT%H%M%SZ"


async def save_forever(store: Store, schedule: SnapshotSchedule, folder: Path) -> None:
    """A state that has not changed is not saved again, so an idle cluster keeps its older snapshots."""
    interval_s = schedule.interval_ns / SECOND_NS
    while True:
        try:
            wait_s = await asyncio.to_thread(_save_if_due, store.snapshot, store.sources.now_ns(), schedule, folder)
        except OSError as error:
            log.error("no snapshot was saved in %s: %s", folder, error)
            wait_s = RETRY_S
        await asyncio.sleep(min(wait_s, interval_s))


def _save_if_due(view: Snapshot, now_ns: int, schedule: SnapshotSchedule, folder: Path) -> float:
    """Returns the seconds until the next is due. The files say when that is, so restarts do not put it off."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    saved = sorted((found[1], int(found[2]), found[0]) for found in map(_NAME.fullmatch, os.listdir(folder)) if found)
    interval_s = schedule.interval_ns / SECOND_NS
    if saved and 0 <= (age_s := now_ns / SECOND_NS - (folder / saved[-1][2]).stat().st_mtime) < interval_s:
        return interval_s - age_s
    if not view.index or (saved and saved[-1][1] == view.index):
        return interval_s
    if saved and view.index < saved[-1][1]:  # The state was lost: saving it would prune the way back.
        log.error("no snapshot was saved: %s holds a later state. Restore it, or move it away", folder)
        return interval_s
    name = f"steppe-{datetime.fromtimestamp(now_ns // SECOND_NS, UTC):{_TIME}}-{view.index}.snap"
    _save(view, now_ns, folder / name)
    log.info("saved the snapshot %s", folder / name)
    for _, _, old in saved[: max(len(saved) + 1 - schedule.retain, 0)]:
        if old != name:
            (folder / old).unlink(missing_ok=True)
    return interval_s


def _save(view: Snapshot, now_ns: int, path: Path) -> None:
    draft = path.with_name(".steppe-draft")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600)) as file:
            write_archive(file, view, now_ns)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)

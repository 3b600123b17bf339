"""Keeps Python's cycle collector away from the state, which is large, long-lived and has no cycles."""

import asyncio
import gc
import sys

YOUNG_OBJECTS = 10_000
SWEEP_EVERY_S = 3600
SWEEP_GROWTH = 1.25


def pause_collector() -> None:
    """For loading, which makes many objects and no garbage."""
    gc.disable()


async def tend_collector() -> None:
    """Freezes what survives a collection, so that each object is looked at once, in a short pause.

    A frozen object can still become part of a dead cycle. So everything is looked at again, at most once an hour,
    if the process has grown.
    """
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, 5, 10)
    gc.callbacks.append(_freeze_survivors)
    gc.enable()
    swept_blocks = sys.getallocatedblocks()
    try:
        while True:
            await asyncio.sleep(SWEEP_EVERY_S)
            if sys.getallocatedblocks() > swept_blocks * SWEEP_GROWTH:
                gc.unfreeze()
                gc.collect()
                gc.freeze()
                swept_blocks = sys.getallocatedblocks()
    finally:
        gc.callbacks.remove(_freeze_survivors)


def _freeze_survivors(phase: str, info: dict[str, int]) -> None:
    # When most of the young objects were garbage, the state is not growing, and the rest are likely to die too.
    if phase == "stop" and info["collected"] < YOUNG_OBJECTS // 2:
        gc.freeze()

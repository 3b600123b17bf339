"""Keeps Python's cycle collector away from the state, which is large, long-lived and has no cycles."""

import asyncio
import gc
import sys
import time

YOUNG_OBJECTS = 20_000
LOOK_EVERY_S = 1
GROWTH_BLOCKS = 100_000
SWEEP_EVERY_S = 3600


def pause_collector() -> None:
    """For loading, which makes many objects and no garbage."""
    gc.disable()


async def tend_collector() -> None:
    """Freezes what has survived, so that a collection looks at new objects only.

    A frozen object can still become part of a dead cycle, so once in a long while everything is looked at.
    """
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, 5, 10)
    gc.enable()
    frozen_blocks, swept_s = sys.getallocatedblocks(), time.monotonic()
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        if time.monotonic() - swept_s > SWEEP_EVERY_S:
            gc.unfreeze()
            swept_s = time.monotonic()
        elif sys.getallocatedblocks() - frozen_blocks < GROWTH_BLOCKS:
            continue
        gc.collect()
        gc.freeze()
        frozen_blocks = sys.getallocatedblocks()

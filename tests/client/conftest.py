import logging

import pytest

from tests.client.rig import Rig


@pytest.fixture
async def bare(tmp_path, caplog):
    """No server or client has started yet. A fault that is only logged fails the test."""
    rig = Rig(tmp_path)
    try:
        yield rig
    finally:
        await rig.close()
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR and r.exc_info]


@pytest.fixture
async def rig(bare):
    await bare.start_server()
    await bare.start_client()
    return bare

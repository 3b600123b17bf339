import pytest

from tests.security.guarded import guarded_api


@pytest.fixture
async def api():
    async with guarded_api() as served:
        yield served

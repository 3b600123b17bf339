import pytest

from tests.drivers.rig import Rig
from tests.support import docker, needs


@pytest.fixture(scope="session")
def engine():
    with docker.engine() as started:
        yield started


@pytest.fixture
def driver_name():
    return "raw_exec"


@pytest.fixture
def rig_engine(request, driver_name):
    return request.getfixturevalue("engine") if driver_name == "docker" else None


@pytest.fixture
async def rig(tmp_path, driver_name, rig_engine):
    if driver_name == "exec":
        needs.root()
        needs.program("runc", "runc")
    made = Rig(tmp_path, driver_name, rig_engine)
    await made.restart()
    yield made
    await made.close()

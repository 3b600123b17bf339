import pytest

from tests.cli.harness import STEPPE, background, eventually, steppe
from tests.support.nomad import free_port


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """The environment for reaching a `steppe agent -dev`, which stops its tasks when it ends."""
    home, http = tmp_path_factory.mktemp("agent"), free_port()
    (home / "agent.hcl").write_text(
        f"ports {{\n http = {http}\n rpc = {free_port()}\n}}\n"
        'plugin "docker" {\n config {\n endpoint = "unix:///nonexistent/docker.sock"\n }\n}\n'
    )
    env = {"NOMAD_ADDR": f"http://127.0.0.1:{http}"}
    words = ("agent", "-dev", "-config", home / "agent.hcl", "-node=box", "-meta", "rack=r0", "-network-interface=lo")
    with open(home / "log", "wb") as log, background(STEPPE, *words, stdout=log, stderr=log) as child:
        try:
            eventually(lambda: child.poll() is not None or " ready" in steppe("node", "status", env=env).out)
            assert child.poll() is None, (home / "log").read_text()
            yield env
        finally:
            child.terminate()
            child.wait(60)

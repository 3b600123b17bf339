"""Runs the commands of docs/tutorial.md as they are written."""

import os
import re
import shlex
import subprocess

from tests.support import needs
from tests.support.cluster import end_processes_under, free_port

NO_ENGINES = """
client {
  options = { "driver.allowlist" = "raw_exec" }
}
"""
# The agent alone gets one more file, which keeps it off the default ports and this machine's container engines.
WRAPPER = """#!/bin/sh
[ "$1" = agent ] && set -- "$@" -config {settings}
exec {steppe} "$@"
"""


def steps():
    """Each block of commands after the installation, with the output that the page shows for it."""
    page = (needs.ROOT / "docs/tutorial.md").read_text()
    install, *rest = re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)\n```)?", page, re.DOTALL)
    assert "pip install" in install[0]
    return rest


def follow_tutorial(steppe, home):
    http, wrapper = free_port(), home / "bin/steppe"
    for folder in ("bin", "work", "tmp"):
        (home / folder).mkdir(parents=True)
    (home / "agent.hcl").write_text(f"ports {{\n http = {http}\n rpc = {free_port()}\n}}\n{NO_ENGINES}")
    wrapper.write_text(WRAPPER.format(settings=shlex.quote(str(home / "agent.hcl")), steppe=shlex.quote(str(steppe))))
    wrapper.chmod(0o755)
    script = "trap 'echo \"EXIT $? $BASH_COMMAND\"' ERR\n" + "echo NEXT-STEP\n".join(block for block, _ in steps())
    env = {"PATH": f"{wrapper.parent}:{os.defpath}", "NOMAD_ADDR": f"http://127.0.0.1:{http}", "TMPDIR": f"{home}/tmp"}
    try:
        with open(home / "output", "w") as output:
            command = ["bash", "-c", script]
            subprocess.run(
                command, cwd=home / "work", env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=240
            )
    finally:
        end_processes_under(home)
        printed = (home / "output").read_text()
        print(printed)
    # A plan that would change something exits with 1.
    assert re.findall(r"^EXIT (\d+ steppe \w+ \w+|.*)", printed, re.MULTILINE) == ["1 steppe job plan"]
    for (block, shown), output in zip(steps(), printed.split("NEXT-STEP\n"), strict=True):
        assert shown in output, block
    assert "Traceback" not in (home / "work/agent.log").read_text()
    assert list((home / "tmp").iterdir()) == []

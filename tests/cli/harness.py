"""Ways to run a command line, and jobspecs to give it."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from steppe.cli import main
from tests.support.cluster import until

STEPPE = str(Path(sys.executable).with_name("steppe"))


class Result(NamedTuple):
    code: int
    out: str
    err: str


def steppe(*words, env=None, stdin=""):
    """Runs our command in this process, which is much quicker than starting one."""
    streams = [io.TextIOWrapper(io.BytesIO(data), "utf-8", write_through=True) for data in (stdin.encode(), b"", b"")]
    with (
        mock.patch.dict(os.environ, env or {}),
        mock.patch.multiple(sys, stdin=streams[0], stdout=streams[1], stderr=streams[2]),
    ):
        code = main.run([str(word) for word in words])
    result = Result(code, *(stream.buffer.getvalue().decode() for stream in streams[1:]))
    assert "unforeseen" not in result.err, result.err
    return result


def process(program, *words, env=None, stdin="", timeout=120):
    done = subprocess.run(
        [program, *map(str, words)], input=stdin, env=environment(env), capture_output=True, text=True, timeout=timeout
    )
    return Result(done.returncode, done.stdout, done.stderr)


def environment(env):
    return {**os.environ, "NOMAD_CLI_SHOW_HINTS": "false", **(env or {})}


@contextlib.contextmanager
def background(program, *words, env=None, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen([program, *map(str, words)], env=environment(env), **options) as child:
        try:
            yield child
        finally:
            child.kill()


def eventually(look):
    return until("a command to show a change", look)


def jobspec(name, *, job="", group="", task="", script="echo started; exec sleep 600", memory=16):
    return f"""
variable "release" {{
  default = "1"
}}
job "{name}" {{
  {job}
  group "main" {{
    {group}
    task "work" {{
      driver = "raw_exec"
      env {{
        RELEASE = var.release
      }}
      config {{
        command = "/bin/sh"
        args    = ["-c", "{script}"]
      }}
      resources {{
        cpu    = 10
        memory = {memory}
      }}
      {task}
    }}
  }}
}}
"""


QUICK_UPDATE = 'update {\n min_healthy_time = "10ms"\n}'
HOST_VOLUME = """
type      = "host"
name      = "%s"
plugin_id = "mkdir"
capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
"""

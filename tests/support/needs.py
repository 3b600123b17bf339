"""Skips that say what a test needs. CI counts a skip as a failure."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"


def root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


def program(name, package):
    """The path of a system program, which comes from `package`."""
    path = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]))
    if path is None:
        pytest.skip(f"needs {name}, from the package {package}")
    return path


def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the folder ../shared")
    return SHARED

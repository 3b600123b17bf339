"""The tutorial and the package as a newcomer gets them: installed, outside the checkout.

The new environments borrow their dependencies from this one, so nothing is downloaded.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.product.tutorial import follow_tutorial
from tests.support import needs

pytestmark = pytest.mark.slow
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-index", "--no-build-isolation")
FETCH = """
import steppe, sys, urllib.request
with steppe.local_cluster(0) as cluster:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for name in sys.argv[2:]:
        served = opener.open(f"{cluster.address}/ui/assets/{name}").read()
        assert served == open(f"{sys.argv[1]}/{name}", "rb").read(), name
    print(opener.open(f"{cluster.address}/ui").read().decode())
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the sources as they lie."""
    folder, git = tmp_path_factory.mktemp("clone"), needs.program("git", "git")
    shutil.copytree(needs.ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(needs.ROOT / name, folder)
    author = ("-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for words in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Sources")):
        run(git, *words, cwd=folder)
    return folder


def install(requirement, home):
    """Returns the new environment's folder of programs."""
    borrowed, python = home / "borrowed", home / "env/bin/python"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "steppe" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=home)
    (next(home.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")
    run(python, *PIP, "install", "--no-compile", *OFFLINE, "-c", needs.ROOT / "constraints.txt", requirement, cwd=home)
    assert run(python, "-c", "import steppe; print(steppe.__file__)", cwd=home).startswith(f"{home}/env/")
    return python.parent


@pytest.fixture(scope="module")
def from_wheel(clone, tmp_path_factory):
    home = tmp_path_factory.mktemp("wheel")
    run(sys.executable, *PIP, "wheel", *OFFLINE, "--no-deps", clone, cwd=home)
    (wheel,) = home.glob("*.whl")
    return install(wheel, home)


def test_the_tutorial_runs_as_written_from_a_wheel(from_wheel, tmp_path):
    follow_tutorial(from_wheel / "steppe", tmp_path)


def test_the_wheel_serves_every_file_of_the_ui(clone, from_wheel, tmp_path):
    folder = clone / "src/steppe/ui"
    names = [
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if path.suffix in (".js", ".mjs", ".css", ".svg", ".html")
    ]
    assert "main.js" in names
    assert re.search("<title>.*Steppe", run(from_wheel / "python", "-c", FETCH, folder, *names, cwd=tmp_path))


def test_an_install_from_git_runs_the_example_of_the_manual(clone, tmp_path):
    programs = install(f"git+file://{clone}", tmp_path)
    run(programs / "steppe", "job", "init", cwd=tmp_path)
    example = re.search(r"```python\n(.*?)```", (needs.ROOT / "docs/reference.md").read_text(), re.DOTALL)[1]
    printed = run(programs / "python", "-c", example, cwd=tmp_path)
    assert all(f"example.greeter[{index}] Hi from replica {index}" in printed for index in (0, 1))

"""What bench makes for a while is gone afterwards, even if it is killed at the worst moment."""

import os
import signal
import subprocess
import sys

import pytest

from bench.launch.scratch import ScratchFolder
from tests.commands import wait_for

KILLED_AFTER_A_CALL = """
import os, pathlib, signal
from bench.cluster import secret
from bench.launch.scratch import ScratchFolder

def call_and_die(*arguments, real=os.{call}):
    real(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

os.{call} = call_and_die
{statement}
"""
OFFER = "secret.offered(pathlib.Path('secret'), 1).__enter__()"


@pytest.mark.parametrize(
    ("call", "statement"), [("mkdir", "ScratchFolder()"), ("close", OFFER), ("replace", OFFER)]
)
def test_a_kill_just_after_making_something_leaves_nothing(tmp_path, call, statement):
    # The reaper is started first, since starting a process makes some of these calls too.
    start = "import tempfile, bench.launch.process as p; tempfile.gettempdir(); p._reaper()"
    program = start + KILLED_AFTER_A_CALL.format(call=call, statement=statement)
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env)
    assert done.returncode == -signal.SIGKILL
    assert wait_for(lambda: not list(tmp_path.iterdir()), 30)


def test_a_folder_is_private_and_is_deleted_unless_it_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    kept = ScratchFolder()
    with kept, ScratchFolder() as other:
        assert other.stat().st_mode & 0o777 == 0o700
        (other / "log").touch()
        kept.keep()
    assert list(tmp_path.iterdir()) == [kept.path]

"""Scripts with the oldest torch, and with Triton. Only `make thorough` installs those two."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.commands import ROOT, bench, by_label, compare
from tests.scripts.variants import written

pytestmark = pytest.mark.slow
OLDEST = ROOT / "build/oldest-torch/bin/python"


def scripts(**commands):
    arms = (f'script:run="{command}",label={label}' for label, command in commands.items())
    return [word for arm in arms for word in ("--stack", arm)]


def with_triton(command, cache):
    """torch's CPU builds have no Triton. With an empty cache, it has to compile."""
    variables = f"TRITON_CACHE_DIR={cache}"
    if importlib.util.find_spec("triton"):
        return f"env {variables} {command}"
    if not (ROOT / "build/triton/installed").exists():
        pytest.skip("there is no Triton; `make build/triton/installed` installs it")
    return f"sh -c '{variables} PYTHONPATH=$PYTHONPATH:{ROOT}/build/triton exec {command}'"


def test_an_older_torch_is_refused_with_the_fix(tmp_path):
    (tmp_path / "torch.py").write_text('__version__ = "2.3.1+cu121"')
    done = bench("check", "--script", f"{sys.executable} -c 'import torch'", cwd=tmp_path, code=1)
    said = " ".join(done.stderr.split())
    assert "has torch 2.3.1+cu121, and bench can only follow" in said
    assert "under torch 2.4 or later. Upgrade torch there" in said


@pytest.mark.thorough
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="torch 2.4 has no wheel for this Python")
def test_scripts_are_checked_and_timed_under_the_oldest_torch(tmp_path):
    version = subprocess.check_output([OLDEST, "-c", "import torch; print(torch.__version__)"])
    assert version.startswith(b"2.4.0")

    def command(name, *changes):
        return written(tmp_path, "tiny", name, changes).replace(sys.executable, str(OLDEST))

    arms = scripts(
        plain=command("plain"),
        compiled=command("compiled") + " compiles",
        flawed=command("flawed", ("1e-2", "2e-2")),
    )
    bench("run", *arms, "--set=max_steps=12", "--repeat=1", "--out", tmp_path / "results")
    assert [run["steps"] for run in by_label(tmp_path / "results").values()] == [12] * 3
    found = compare(tmp_path / "results", "--baseline", "plain")
    assert found["compiled"]["parity"] == "identical"
    assert [cause["kind"] for cause in found["flawed"]["causes"]] == ["learning_rate"]


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["overlay", "trace"])
def test_triton_compiles_in_a_watched_script(method, tmp_path):
    """It hands a temporary file to ptxas, which must find what Python wrote there."""
    command = written(tmp_path, "kernel", "kernel")
    arms = scripts(
        plain=with_triton(command, tmp_path / "cache-1"),
        kernel=with_triton(f"{command} triton", tmp_path / "cache-2"),
    )
    words = "check", *arms, "--set=max_steps=8", "--json"
    done = bench(*words, cwd=tmp_path, env={"BENCH_SANDBOX": method})
    assert json.loads(done.stdout)["parity"] == "identical"

"""Explaining and tuning real scripts. Their faults are many times as large as a machine's noise."""

import gzip
import json
import shlex
import sys

import pytest

from bench.analysis.remedies import BY_KEY
from tests.commands import ROOT, bench, show
from tests.scripts.variants import written

pytestmark = pytest.mark.slow
LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
THREE_FAULTS = ROOT / "examples/scripts/three_faults.py"
COLLECTS = ("time.sleep(0.01)", "time.sleep(0.01); gc.collect(); gc.collect()")


def line_of(file, code):
    lines = enumerate(file.read_text().splitlines(), 1)
    return next(f"{file.name}:{number}" for number, line in lines if code in line)


def test_one_script_is_told_what_to_change_and_where(tmp_path):
    words = ["--script", shlex.join([*LAUNCHER, THREE_FAULTS.name]), "--steps=16", "--repeat=1"]
    done = bench("explain", *words, "--json", "--out", tmp_path, cwd=THREE_FAULTS.parent)
    (arm,) = json.loads(done.stdout)["arms"]
    assert sum(part["seconds"] for part in arm["parts"]) == pytest.approx(arm["step_seconds"], 0.03)
    places = {each["remedy"]: each["where"] for each in arm["advice"]}
    assert places["remedy.no_collect"] == line_of(THREE_FAULTS, "gc.collect()")
    assert places["remedy.loader_workers"] == line_of(THREE_FAULTS, "= DataLoader(")
    assert places["remedy.no_sync"] == line_of(THREE_FAULTS, "loss.backward()")
    ledger = gzip.decompress(next(tmp_path.glob("*/profiles/*/rank-0.ledger*")).read_bytes())
    lines = {entry["site"]["line"] for entry in json.loads(ledger)["entries"]} - {None}
    assert {line.partition(":")[0] for line in lines} == {THREE_FAULTS.name}  # none of bench's
    (run,) = show(tmp_path)
    weights = (16 + 1) * 1024 + (1024 + 1) * 1024 + (1024 + 1) * 4
    assert run["reduced_bytes_per_step"] == 4 * 4 * weights  # four passes, in fp32
    assert run["communication_seconds_per_step"] > 0


@pytest.mark.thorough
def test_tuning_ends_with_the_edit_and_leaves_the_script_alone(tmp_path):
    command = written(tmp_path, "tiny", "train", [COLLECTS])
    before = (script := tmp_path / "train.py").read_text()
    slow_to_try = (f"remedy.{name}=off" for name in ("compile", "threads", "fused_optimizer"))
    arm = f'script:run="{command}",{",".join(slow_to_try)}'
    words = ["--stack", arm, "--set=max_steps=8", "--budget=30m", "--json"]
    (found,) = json.loads(bench("tune", *words, cwd=tmp_path).stdout)["stacks"]
    edit = found["edits"][0]
    assert (edit["remedy"], edit["where"]) == ("remedy.no_collect", line_of(script, "gc.collect"))
    assert found["parity"] == "identical" and "remedy.no_collect=on" in found["arm"]
    assert script.read_text() == before


def test_the_remedies_that_change_no_arithmetic_keep_the_work(tmp_path):
    numbers = {"no_sync": 4, "loader_workers": 1, "bucket_size": 1, "threads": 1}
    left_out = ("compile", "autocast", "tf32", "persistent_loader_workers")
    names = [each.name for each in BY_KEY.values() if each.name not in left_out]
    keys = ",".join(f"remedy.{name}={numbers.get(name, 'on')}" for name in names)
    arm = f'script:run="{shlex.join([*LAUNCHER, str(THREE_FAULTS)])}"'
    arms = ["--stack", arm, "--stack", f"{arm},{keys},label=remedied"]
    (found,) = json.loads(bench("check", *arms, "--set=max_steps=8", "--json").stdout)[
        "comparisons"
    ]
    assert (found["parity"], found["causes"]) == ("identical", [])


CURRICULUM = """
import sys, torch
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs, self.noise = torch.randn(16, 8), [0.1]
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return self.inputs[index] + sum(self.noise) * torch.randn(8)
rows, model = Rows(), torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
own = {"num_workers": 1, "persistent_workers": True} if sys.argv[1:] else {}
loader = torch.utils.data.DataLoader(rows, 4, **own)
for epoch in range(200):
    for batch in loader:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    rows.noise.append(0.5)
"""


def test_workers_that_miss_a_change_of_the_data_never_pass(tmp_path):
    (tmp_path / "train.py").write_text(CURRICULUM)
    command, options = f"{sys.executable} train.py", ["--set=max_steps=12", "--json"]
    arms = ["--script", command, "--script", f"{command} persistent"]
    arms += ["--stack", f'script:run="{command}",remedy.persistent_loader_workers=1']
    done = bench("check", *arms, *options, cwd=tmp_path, code=1)
    written_so, remedied = json.loads(done.stdout)["comparisons"]
    assert (written_so["parity"], written_so["causes"][0]["where"]) == ("different", "Rows.noise")
    assert remedied["verdict"] == "invalid" and "Rows.noise" in remedied["reasons"][0]

"""What is on a script's clock, what its steps count, and when it cannot take turns."""

import gzip
import json
import shlex
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from bench.launch.process_tree import ProcessTree
from bench.launch.script_ranks import ScriptRanks
from bench.observer.batches import Draw, Epoch, total_samples
from bench.observer.side_work import SideWork
from bench.observer.waits import WaitClock
from bench.wire.observed import Observation
from tests.commands import bench, by_label, compare, invoke, show
from tests.made_up import probe, write_run
from tests.scripts.variants import written


class Script:
    """Tells SideWork what a training loop does, one word at a time."""

    def __init__(self, folder):
        self.side_work = SideWork(None, lambda *_: None)
        self.model, self.other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        self.side_work.note_trained(self.model.parameters())
        self.rows, self.folder = [torch.zeros(1)], folder
        self.epoch, self.validation = Epoch(None, object(), self.rows, trains=True), Epoch(None)

    def is_off_the_clock(self, words):
        draws = []
        self.side_work.begin_step()
        for word in words.split():
            if word == "draw":
                draws.append(Draw(self.epoch, 0, 4))
            elif word == "backward":
                self.side_work.backward()
            elif word in ("next-epoch", "new-loader"):
                loader = self.epoch.loader if word == "next-epoch" else object()
                self.epoch = Epoch(None, loader, self.rows, trains=True)
            elif word == "append":
                self.rows.append(torch.zeros(1))
            elif word == "overwrite":
                self.rows[0].add_(1)
            elif word == "save":
                torch.save(1, self.folder / "saved.pt")
            elif word in ("validate", "second-loader"):
                epoch = Epoch(None)
                time.sleep(0.002)
                draws += [Draw(epoch, 0, 4)] * (3 if word == "validate" else 1)
                epoch.last_used = time.perf_counter()
            else:
                (self.other if word == "teacher" else self.model).eval()
                time.sleep(0.002)
                if word == "validate-on":
                    draws.append(Draw(self.validation, 0, 4))
                self.model.train()
        return any(self.side_work.end_step(draws))


@pytest.mark.parametrize(
    ("usual", "fifth", "apart"),
    [
        ("draw backward", "toggle draw backward", True),
        ("draw backward", "validate-on draw backward", True),
        ("draw backward", "validate next-epoch draw backward", True),
        ("draw backward", "draw validate backward", True),
        ("draw backward", "save draw backward", True),
        ("draw toggle backward", "toggle draw toggle backward", True),
        ("toggle draw backward", "toggle validate draw backward", True),
        ("backward", "toggle backward", False),
        ("backward", "validate backward", False),
        ("draw backward", "validate new-loader draw backward", False),
        ("draw backward", "validate append next-epoch draw backward", False),
        ("draw backward", "validate-on overwrite draw backward", False),
        ("draw backward", "draw toggle backward", False),
        ("draw backward", "backward toggle draw backward", False),
        ("draw backward", "teacher draw backward", False),
        ("draw backward", "second-loader draw backward", False),
        ("toggle backward", "toggle backward", False),
        ("toggle backward", "backward", False),
        ("validate save draw backward", "validate save draw backward", False),
    ],
)
def test_only_what_is_rare_and_no_part_of_a_step_is_off_the_clock(
    usual, fifth, apart, tmp_path, monkeypatch
):
    for owner, name in ((torch.nn.Module, "train"), (torch, "save")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that they are put back
    script = Script(tmp_path)
    found = [script.is_off_the_clock(words) for words in [usual, usual, usual, usual, fifth] * 3]
    assert found == [False, False, False, False, apart] * 3


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.zeros(10, 35))


def packed(rows):
    return {"position_ids": torch.arange(5).repeat(len(rows), 7)}


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"batch_size": 4}, [4, 4, 2]),
        ({"batch_size": 5, "collate_fn": torch.stack}, [5, 5]),
        ({"batch_size": 5, "collate_fn": lambda rows: torch.stack(rows, 1)}, [None, None]),
        ({"batch_size": 5, "collate_fn": torch.cat}, [None, None]),
        ({"batch_size": 5, "collate_fn": packed}, [None, None]),
        ({"batch_size": None}, [None] * 10),
    ],
)
def test_a_streams_samples_are_counted_only_where_that_is_sure(options, counts):
    batches = iter(DataLoader(Stream(), **options))
    assert [Draw.of(Epoch.of(batches), 0, batch).samples for batch in batches] == counts


@pytest.mark.parametrize(
    ("collate", "samples"),
    [
        (torch.stack, 4),
        (lambda rows: torch.stack(rows, 1), 4),
        (lambda rows: {"images": rows}, 4),
        (lambda rows: {"position_ids": torch.arange(5).repeat(1, len(rows))}, 4),
        (lambda rows: object(), 4),
        (lambda rows: torch.stack(rows[1:]), None),
        (lambda rows: torch.stack(rows[1:])[:, :4], None),
        (lambda rows: {"images": rows[1:]}, None),
    ],
)
def test_rows_that_a_collate_fn_drops_are_not_counted(collate, samples):
    (batch,) = DataLoader(torch.zeros(4, 7), 4, collate_fn=collate)
    (epoch := Epoch(None)).sizes.append(4)
    assert Draw.of(epoch, 0, batch).samples == samples


@pytest.mark.parametrize(
    ("sizes", "passes", "samples"),
    [([0, 4], 1, 4), ([4, 2], 2, 6), ([4], 3, 4), ([4, 4], 1, None), ([4, None], 2, None)],
)
def test_a_step_that_may_have_skipped_a_batch_has_no_count(sizes, passes, samples):
    assert total_samples([Draw(Epoch(None), 0, size) for size in sizes], passes) == samples


@pytest.mark.parametrize("beside", ["", "sleep 60 & "])
def test_a_process_beside_the_ranks_is_a_helper_but_their_launcher_is_not(beside, tmp_path):
    command = f"{beside}sh -c 'echo $$ > draft; mv draft rank; exec sleep 60'; true"
    ranks = ScriptRanks(tmp_path, None, None)
    program = SimpleNamespace(words=["sh", "-c", command], folder=tmp_path, env={})
    ranks._tree = ProcessTree(program, tmp_path / "log")
    try:
        while not (tmp_path / "rank").exists():
            assert ranks.tree.wait(0.02) is None
        rank = psutil.Process(int((tmp_path / "rank").read_text()))
        while rank.children():
            time.sleep(0.01)
        ranks._processes[0] = rank
        assert ranks.has_bystanders() == bool(beside)
    finally:
        ranks.kill()


def test_the_wait_clock_counts_a_blocked_thread_only_while_it_is_started():
    clock = WaitClock(enabled=True)
    clock.start()
    threading.Event().wait(0.05)
    assert clock.take() > 0.04
    time.sleep(0.01)
    assert clock.take() == 0


def test_a_command_cannot_be_profiled(tmp_path):
    words = "run", "--stack", "command:run=true", "--profile", "--out", tmp_path
    assert "--profile gives no trace" in invoke(*words, code=2).output
    assert not any(tmp_path.iterdir())


LATE_THREAD = """
import queue
ready = queue.Queue(2)
def read():
    while True:
        ready.put(time.sleep(0.1))
def wait_for_reader():
    if step == 6:
        threading.Thread(target=read, daemon=True).start()
    if step > 6:
        ready.get()
def save_slowly"""
WAITING = {
    "worker": [
        ("4, shuffle=True)", "4, shuffle=True, num_workers=1, multiprocessing_context='fork')"),
        ("rows = ", "class Slow(TensorDataset):\n    def __getitem__(self, index):\n"
         "        time.sleep(0.025)\n        return super().__getitem__(index)\nrows = "),
        ("= TensorDataset(", "= Slow("),
    ],
    "late-thread": [
        ("def save_slowly", LATE_THREAD),
        ("loss.backward()", "loss.backward(); wait_for_reader()"),
    ],
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", WAITING)
def test_no_repeat_in_which_lockstep_could_hide_a_wait_is_kept(name, tmp_path):
    plain = written(tmp_path, "tiny", "plain")
    waiting = written(tmp_path, "tiny", "waiting", WAITING[name])
    words = "--script", plain, "--script", waiting, "--set=max_steps=16", "--repeat=1"
    done = bench("run", *words, "--out", tmp_path / "results")
    assert "waiting.py waits for" in done.stderr
    runs = show(tmp_path / "results")
    assert [(run["mode"], run["restarts"]) for run in runs] == [("sequential", 0)] * 2
    assert all("repeats are sequential" in " ".join(run["warnings"]) for run in runs)
    assert [each.name for each in tmp_path.glob("results/*/waits/*")] == ["2-waiting-py"]


@pytest.mark.parametrize("cut_short", [True, False])
def test_a_script_that_bench_cuts_short_is_not_said_to_end_sooner(cut_short, tmp_path):
    seen = probe().model_copy(update={"observed": Observation()})
    folder = write_run(tmp_path, "short", steps=9, planned_steps=14, probes=[seen], job_steps=14)
    if cut_short:
        with (folder / "events/launcher.jsonl").open("a") as file:
            print('{"event":"cut_short"}', file=file)
    (run,) = show(tmp_path)
    assert any("ended by itself" in text for text in run["warnings"]) != cut_short
    assert run["job_steps"] == (14 if cut_short else 9)


TIME_FIRST = """
import sys, torch
from torch import nn
torch.manual_seed(0)
text = torch.randint(1, 50, (7000,)).view(int(sys.argv[1]), -1).t()
model = nn.ModuleList([nn.Embedding(50, 8), nn.LSTM(8, 8), nn.Linear(8, 50)])
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for at in range(0, len(text) - 35, 35):
    scores = model[2](model[1](model[0](text[at : at + 35]))[0])
    nn.functional.cross_entropy(scores.flatten(0, 1), text[at + 1 : at + 36].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def time_first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("time-first")
    (script := folder / "a.py").write_text(TIME_FIRST)
    words = ["--set=max_steps=8", "--repeat=1", "--profile", "--out", folder / "results"]
    for batch in ("20", "10"):
        words += ["--script", shlex.join([sys.executable, str(script), batch])]
    return folder / "results", bench("run", *words).stdout


@pytest.mark.slow
def test_without_a_sure_count_speed_is_by_the_step_and_the_batch_still_differs(time_first):
    results, printed = time_first
    found = compare(results, "--baseline", "a.py")["a.py#2"]
    assert (found["parity"], found["speed_unit"]) == ("different", "steps")
    assert [cause["kind"] for cause in found["causes"]] == ["global_batch"]
    old, new = by_label(results).values()
    assert found["speed_ratio"] == pytest.approx(new["steps_per_second"] / old["steps_per_second"])
    assert [old[key] for key in ("samples_per_second", "global_batch", "micro_batch")] == [None] * 3
    assert old["data_seconds_per_step"] is None
    assert old["mode"] == "lockstep"
    assert not any(results.glob("*/waits"))
    invoke("report", results, "--out", results.with_name("report"))
    for text in (printed, (results.with_name("report") / "index.html").read_text()):
        assert "compared by the time per step" in text
        assert "Samples/s" not in text


@pytest.mark.slow
def test_a_script_is_profiled_in_a_launch_of_its_own(time_first):
    first, _ = time_first[0].glob("*/profiles/*/rank-0.trace.json.gz")
    trace = json.loads(gzip.decompress(first.read_bytes()))
    names = [each["name"] for each in trace["traceEvents"]]
    assert names.count("Optimizer.step#SGD.step") == 4

import io
import json
import os
import time

import pytest
from rich.console import Console
from rich.text import Text

from bench.collect.nvml import Nvml
from bench.collect.progress import Display, Follower, Forecast, RunProgress
from bench.collect.sampler import Sampler
from bench.wire.events import EventFile
from tests.made_up import step_event
from tests.nvml_standin import Gpu, build_standin

UUID = "11111111-2222-3333-4444-555555555555"


@pytest.mark.parametrize("lockstep", [False, True])
def test_the_sampler_counts_only_its_own_turns(tmp_path, monkeypatch, lockstep):
    driver = build_standin(tmp_path)

    def meter_reads(joules):
        ours = Gpu(
            f"GPU-{UUID}",
            used_bytes=2**30,
            energy_millijoules=1000 * joules,
            processes={os.getpid(): 2**29},
        )
        driver.set_gpus(Gpu("GPU-another"), ours)

    meter_reads(100)
    driver.load(monkeypatch)
    nvml = Nvml.open()
    sampler = Sampler(EventFile(tmp_path / "samples"), [os.getpid()], nvml, lockstep)
    sampler.watch_gpus({UUID: [os.getpid()]})
    meter_reads(110)
    sampler.count_energy()
    meter_reads(500)  # another arm's turn
    sampler.begin_turn()
    meter_reads(505)
    sampler.sample(1.0, "training", [])
    nvml.close()
    sample = json.loads((tmp_path / "samples").read_text())
    (gpu,) = sample["gpus"]
    assert (gpu["energy_joules"], gpu["process_memory_bytes"]) == (15, 2**29)
    assert gpu["device_memory_bytes"] == (None if lockstep else 2**30)
    assert sample["rank_memory_bytes"][0] > 2**20


RANK_0, RANK_1, LAUNCHER, RIVAL_0, RIVAL_1, STRANGER = 101, 102, 100, 201, 202, 900


@pytest.mark.parametrize(
    ("listed", "is_script", "foreign"),
    [
        ([RANK_0, RIVAL_0, RANK_1, RIVAL_1, LAUNCHER], True, 0),
        ([RANK_0, RIVAL_0, RANK_1, STRANGER], True, 1),
        # In a container the driver lists the host's PIDs, and only their number tells.
        (range(7000, 7002), True, 0),
        (range(7000, 7004), True, None),
        (range(7000, 7005), True, 1),
        (range(7000, 7003), False, 1),
    ],
)
def test_a_scripts_other_processes_are_no_strangers_on_the_first_gpu(
    tmp_path, monkeypatch, listed, is_script, foreign
):
    def sampler(first, second, *more):
        members = (lambda: [first, second, *more]) if is_script else None
        made = Sampler(EventFile(tmp_path / str(first)), [], nvml, True, members)
        made.watch_gpus({UUID: [first], "second": [second]})
        return made

    driver = build_standin(tmp_path)
    driver.set_gpus(Gpu(f"GPU-{UUID}", processes=dict.fromkeys(listed, 2**29)))
    driver.load(monkeypatch)
    nvml = Nvml.open()
    sampler(RANK_0, RANK_1, LAUNCHER).sample(1.0, "training", [sampler(RIVAL_0, RIVAL_1)])
    nvml.close()
    first_gpu = json.loads((tmp_path / str(RANK_0)).read_text())["gpus"][0]
    assert first_gpu["foreign_processes"] == foreign


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_follows_the_events(tmp_path, terminal):
    files = [tmp_path / "0", tmp_path / "1"]
    follower = Follower(files, total_steps=10, untimed=1)
    assert follower.progress("a", "startup", None).steps == 0
    for file in files:
        file.write_text(
            "".join(json.dumps(step_event(n, 0.5)) + "\n" for n in (1, 2)) + '{"event":'
        )
    screen = io.StringIO()
    with Display(Console(file=screen, force_terminal=terminal, width=120, _environ={})) as display:
        display.forecast = Forecast("Repeat 1 of 2", time.monotonic() - 1, later_seconds=96)
        display.show([follower.progress("[red]a", "training", 2**30)])
    for words in (
        "[red]a",
        "step 2/10",
        "96.0 samples/s",
        "about 1.7 min left in all",
        "host 1.00 GiB",
    ):
        assert words in screen.getvalue()
    assert ("\x1b[" in screen.getvalue()) == terminal
    with files[0].open("a") as file:
        file.write('"evaluating", "share": 0.25}\n')
    assert follower.progress("a", "evaluation", None).phase == "evaluation 25%"


def test_the_live_table_fits_80_columns_and_keeps_what_tells_arms_apart():
    labels = [f"ddp:padding=max_length,attention=eager,micro_batch={n},threads=1" for n in (6, 12)]
    runs = [RunProgress(x, "training", 12_000, 90_000, 1234.5, 60, 2**30, 2**36) for x in labels]
    screen = io.StringIO()
    with Display(Console(file=screen, force_terminal=True, width=80, _environ={})) as display:
        display.show(runs)
    first, second = Text.from_ansi(screen.getvalue().partition("\r")[0]).plain.splitlines()
    assert max(len(first), len(second)) <= 78
    assert "micro_batch=6" in first and "micro_batch=12" in second and "GPU 64.0" in second

import io
import json
import os

import pytest
from rich.console import Console

from bench.collect.nvml import Nvml
from bench.collect.progress import Display, Follower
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
        display.show([follower.progress("[red]a", "training", 2**30)])
    for words in ("[red]a", "step 2/10", "96.0 samples/s", "ETA 4.0 s", "host 1.00 GiB"):
        assert words in screen.getvalue()
    assert ("\x1b[" in screen.getvalue()) == terminal
    with files[0].open("a") as file:
        file.write('"evaluating", "share": 0.25}\n')
    assert follower.progress("a", "evaluation", None).phase == "evaluation 25%"

"""The `command` stack: a user's own training command, sampled from outside and read by its log."""

import contextlib
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil

from bench import units
from bench.collect.nvml import Nvml
from bench.collect.progress import Display, RunProgress
from bench.collect.sampler import SAMPLE_SECONDS, Sampler
from bench.errors import BenchError
from bench.importers import reading
from bench.importers.protocol import LoggedRun
from bench.importers.storing import write_log_events
from bench.launch import process
from bench.launch.command_arm import CommandArm
from bench.launch.controls import Controls
from bench.store import write
from bench.store.owner import current_owner, hold
from bench.store.replay import pack
from bench.store.schema import ExperimentRecord, Origin, RunRecord, Status
from bench.wire.events import EventFile

_OUTPUT = "logs/output.log"
_NOTE = (
    "bench did not run this training, and knows it only from its log: warm-up is in its speed, "
    "and its memory is sampled twice a second."
)


def run_command(
    arm: CommandArm,
    experiment: ExperimentRecord,
    parent: Path,
    repeat: int,
    nvml: Nvml | None,
    display: Display,
) -> None:
    folder, title = _new_run(arm, experiment, parent, repeat), f"{arm.label} (repeat {repeat})"
    lock, events = hold(folder), EventFile(folder / "events/launcher.jsonl")
    events.write("phase", name="training", t=0)
    began, started_at = time.monotonic(), time.time()
    status: Status = "interrupted"
    error, code = None, None
    try:
        code = _watch(arm, folder, title, nvml, display)
        seconds = time.monotonic() - began
        if code:
            tail = process.last_lines(folder / _OUTPUT, 3)
            raise BenchError(
                f"the command exited with code {code} (see {folder / _OUTPUT})\n{tail}"
            )
        write_log_events(folder, _logged(arm, folder, started_at))
        status = "completed"
    except (BenchError, OSError) as problem:
        status, error = "failed", str(problem)
    finally:
        seconds = time.monotonic() - began if code is None else seconds
        events.write("end", status=status, error=error, t=round(seconds, 4))
        events.close()
        lock.close()
    pack(folder)
    display.say(
        f"{title} {status}" + (f": {error}" if error else f" after {units.duration(seconds)}")
    )


def _new_run(arm: CommandArm, experiment: ExperimentRecord, parent: Path, repeat: int) -> Path:
    stem = f"{experiment.labels.index(arm.label) + 1}-{write.slug(arm.label)}-r{repeat}"
    attempt = 1 + len([*parent.glob(stem), *parent.glob(f"{stem}-a*")])
    name = stem + (f"-a{attempt}" if attempt > 1 else "")
    (stored,) = (each for each in experiment.commands if each.label == arm.label)
    record = RunRecord(
        id=f"{experiment.id}/{name}",
        created=write.now(),
        label=arm.label,
        stack="command",
        job=experiment.job,
        experiment=experiment.id,
        arms=experiment.labels,
        mode="sequential",
        repeat=repeat,
        attempt=attempt,
        options=stored.settings,
        env=stored.env,
        controls=Controls(variables={}, cores=[], timeout_seconds=0).recorded(),
        hosts=[experiment.host],
        notes=[_NOTE],
        owner=current_owner(),
        origin=Origin(format="command", file=arm.log or _OUTPUT, given=arm.given),
    )
    return write.new_run_folder(parent / name, record)


def _watch(arm: CommandArm, folder: Path, title: str, nvml: Nvml | None, display: Display) -> int:
    """Run the command to its end, and give its exit code."""
    (folder / "logs").mkdir()
    with (folder / _OUTPUT).open("wb") as log:
        env = {"PYTHONUNBUFFERED": "1", **arm.env}
        child = process.start(arm.words, log, env=env, cwd=Path(arm.folder))
    sampler = Sampler(EventFile(folder / "events/host-0.jsonl"), [], nvml, shares_devices=False)
    began, groups = time.monotonic(), {child.pid}
    try:
        while True:
            family = _family(child.pid)
            sampler.follow(family)
            sampler.sample(time.monotonic() - began, "training", [])
            # torchrun gives each rank a session of its own, which would outlive the command's.
            groups |= process.adopt_groups(family, groups)
            for group in groups - {child.pid}:
                if not process.group_lives(group):  # its number could go to a stranger
                    groups.remove(group)
            if display.is_due():
                memory = sampler.largest_memory_bytes
                display.show([RunProgress(title, "running", 0, 0, None, None, memory, None)])
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(SAMPLE_SECONDS)
    finally:
        process.kill(child)
        for group in groups - {child.pid}:
            process.kill_group(group)
        sampler.close()


def _family(pid: int) -> list[int]:
    try:
        return [pid, *(each.pid for each in psutil.Process(pid).children(recursive=True))]
    except psutil.Error:
        return []


def _logged(arm: CommandArm, folder: Path, started_at: float) -> LoggedRun:
    source = Path(arm.folder, arm.log) if arm.log else folder / _OUTPUT
    try:
        found = reading.read_paths([source], {}, lambda _: None)
    except BenchError as error:
        raise BenchError(
            f"the command ran, but its log cannot be read. Name one with log=PATH. {error}"
        ) from None
    # File times can lag the clock a little.
    found = [each for each in found if each.files[0].stat().st_mtime > started_at - 2]
    if not found:
        raise BenchError(
            f"the command did not write {source}, so that is an earlier run's. Check log=."
        )
    if arm.log and source.is_file():
        shutil.copy(source, folder / "logs/read.log")  # the next repeat may overwrite it
    runs = [run for each in found for run in each.runs]
    last = next((run for run in reversed(runs) if run.steps), runs[-1])
    return replace(last, shows_launches=True)

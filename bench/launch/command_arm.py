"""The `command` arm: a user's own training command, sampled from outside and read by its log."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.collect.nvml import Nvml
from bench.collect.progress import RunProgress
from bench.collect.sampler import SAMPLE_SECONDS, Sampler
from bench.errors import BenchError
from bench.importers import columns, reading, step_lines
from bench.importers.protocol import LoggedRun
from bench.importers.storing import check_given, write_log_events
from bench.jobs.arms import Arm, refuse_if_empty
from bench.launch import logs, process
from bench.launch.arm import ExperimentState, Plan, PlannedArm
from bench.launch.live_run import LiveRun
from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program
from bench.launch.rank_group import Tick
from bench.launch.spec import Controls
from bench.store import owner, write
from bench.store.schema import Origin, StoredCommand
from bench.wire.events import EventFile, Phase

_OUTPUT = "logs/output.log"
_NOTE = (
    "bench did not run this training, and knows it only from its log: warm-up is in its speed, "
    "and its memory is sampled twice a second."
)
_UNREADABLE_LOG = (
    "The command ran, but its log cannot be read, so only its wall clock and memory are known. If "
    "it trains with PyTorch, run it with --script, which needs no log. Otherwise give the arm "
    "log=PATH, pattern=REGEX or column.ROLE=NAME, which stand for --pattern and --column. {}"
)


@dataclass(frozen=True)
class CommandArm(PlannedArm):
    noun = "command"
    trains_the_job = is_paced = False
    description = "Your own training command, sampled from outside and read by its log"
    keys = (
        "run",
        "log",
        "cwd",
        "workers",
        "global_batch",
        "micro_batch",
        "precision",
        "padding",
        "pattern",
        *(f"column.{role}" for role in columns.ROLES),
    )

    label: str
    program: Program
    log: str | None
    """A file or folder to read in place of the command's output."""
    given: dict[str, Any]
    """What the user said about the training, such as its global batch."""
    reading_keys: dict[str, str]
    """`pattern` and `column.ROLE`, which say how to read the log."""

    @classmethod
    def from_typed(cls, arm: Arm) -> "CommandArm":
        settings = {key: str(value) for key, value in arm.settings.items()}
        refuse_if_empty(arm.stack, settings, "log")
        program, log = Program.of(arm, cls.keys), settings.get("log")
        how = {
            key: settings.pop(key)
            for key in list(settings)
            if key.startswith(("pattern", "column."))
        }
        if "pattern" in how:
            step_lines.user_format([how["pattern"]])  # refuses a bad one before the command runs
        facts = {key: value for key, value in settings.items() if key not in ("run", "cwd", "log")}
        return cls(arm.label, program, log, check_given(facts, f"--stack {arm.label}"), how)

    @property
    def variables(self) -> Mapping[str, str]:
        return self.program.env

    def stored(self, plan: Plan) -> StoredCommand:
        log = {"log": self.log} if self.log else {}
        settings = self.program.settings | log | self.given | self.reading_keys
        position, env = plan.arms.index(self), plan.stored_env(self)
        return StoredCommand(label=self.label, position=position, settings=settings, env=env)

    def describe(self, plan: Plan) -> str:
        return f"{self.label}: {self.program}"

    def open_run(self, experiment: ExperimentState, repeat: int) -> LiveRun:
        stored = self.stored(experiment.plan)
        record = write.run_record(
            experiment.record,
            self.label,
            repeat,
            stack=stored.stack,
            options=stored.settings,
            env=stored.env,
            controls=Controls().recorded(),
            hosts=[experiment.record.host],
            notes=[_NOTE],
            origin=Origin(format="command", file=self.log or _OUTPUT, given=self.given),
        )
        folder = write.new_attempt(experiment.folder, record)
        return _CommandRun(self, f"{self.label} (repeat {repeat})", folder, experiment.nvml)


class _CommandRun(LiveRun):
    """bench cannot pace a command, so `start` runs it to its end."""

    def __init__(self, arm: CommandArm, title: str, folder: Path, nvml: Nvml | None) -> None:
        super().__init__(title, folder)
        self._arm, self._nvml, self._seconds = arm, nvml, 0.0
        self.on_end.enter_context(owner.hold(folder))

    @property
    def seconds(self) -> float:
        return self._seconds

    def progress(self) -> RunProgress:
        memory = self.sampler.largest_memory_bytes if self.sampler else None
        return RunProgress(self.title, "running", 0, 0, None, None, memory, None)

    def start(self, tick: Tick) -> None:
        self.events.record(Phase("training", 0))
        started_at, output, code = time.time(), self.folder / _OUTPUT, 0
        try:
            if code := self._execute(output, tick):
                tail = process.last_lines(output, 3)
                raise BenchError(f"the command exited with code {code} (see {output})\n{tail}")
            if logs.catch_up(output) and not self._arm.log:
                raise BenchError(f"the end of the output is not in {output}. Is the disk full?")
            write_log_events(self.folder, self._read_log(started_at))
        except (BenchError, OSError) as problem:
            self.end("failed", str(problem), "killed" if process.ended_from_outside(code) else None)
        self.end("completed")

    def _execute(self, output: Path, tick: Tick) -> int:
        tree, began = ProcessTree(self._arm.program, output, may_call_srun=True), time.monotonic()
        samples = EventFile(self.folder / "events/host-0.jsonl")
        self.sampler = Sampler(samples, [], self._nvml, shares_devices=False)
        try:
            while True:
                self.sampler.follow(tree.members())
                self.sampler.sample(time.monotonic() - began, "training", [])
                tick()
                if (code := tree.wait(SAMPLE_SECONDS)) is not None:
                    if tree.problem:
                        raise BenchError(f"{tree.problem}.")
                    return code
        finally:
            tree.kill()
            self._seconds = time.monotonic() - began

    def _read_log(self, started_at: float) -> LoggedRun:
        arm = self._arm
        source = Path(arm.program.folder, arm.log) if arm.log else self.folder / _OUTPUT
        roles = {key.removeprefix("column."): name for key, name in arm.reading_keys.items()}
        patterns = [roles.pop("pattern")] if "pattern" in roles else []
        try:
            found = reading.read_paths([source], roles, lambda _: None, patterns)
        except BenchError as error:
            self.events.write("note", text=_UNREADABLE_LOG.format(error))
            return LoggedRun(CommandArm.noun)
        # File times can lag the clock a little.
        found = [each for each in found if each.files[0].stat().st_mtime > started_at - 2]
        if not found:
            raise BenchError(
                f"the command did not write {source}, so that is an earlier run's. Check log=."
            )
        if arm.log and source.is_file():
            with source.open("rb") as file, logs.open_log(self.folder / "logs/read.log") as copy:
                shutil.copyfileobj(file, copy)  # the next repeat may overwrite it
        runs = [run for each in found for run in each.runs]
        last = next((run for run in reversed(runs) if run.steps), runs[-1])
        return replace(last, shows_launches=True)

"""The interface through which runs of every kind of arm take turns, and how each of them ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from bench import redaction, units
from bench.collect import limits
from bench.collect.progress import Follower, RunProgress
from bench.collect.sampler import Sampler
from bench.launch import logs
from bench.launch.rank_group import Tick
from bench.store.replay import pack
from bench.wire.events import End, EventFile, Status
from bench.wire.messages import Cause

_THROTTLED_SHARE = 0.1


class LiveRun(ABC):
    """A run from its launch to its exit. The methods that do nothing here are optional."""

    saves_checkpoints = False
    """Whether an interrupt has to wait for `save`."""

    def __init__(self, title: str, folder: Path) -> None:
        self.title, self.folder = title, folder
        self.status: Status = "running"
        self.error: str | None = None
        self.cause: Cause | None = None
        self.steps_done = self.untimed_steps = self.last_step = 0
        self.is_cut_short = False
        """Whether a deadline stopped it before its last step."""
        self.siblings: Sequence[LiveRun] = ()
        """The other runs that are alive in lockstep with this one."""
        self.events = EventFile(folder / "events/launcher.jsonl")
        self.sampler: Sampler | None = None
        self.on_end = ExitStack()
        self.end_is_stored = False
        self.follower = Follower([], 0, 0)
        self._periods = limits.throttled_periods()

    @property
    @abstractmethod
    def seconds(self) -> float:
        """The time since launch, without the time in which other arms had their turns."""

    @property
    def has_steps_left(self) -> bool:
        return self.status == "running" and self.steps_done < self.last_step

    @property
    def had_helpers(self) -> bool:
        """Whether it had work in the background that may go on between its turns."""
        return False

    @abstractmethod
    def start(self, tick: Tick) -> None: ...

    @abstractmethod
    def progress(self) -> RunProgress: ...

    def train(self, steps: int, tick: Tick) -> None: ...

    def watch(self) -> None:
        """Takes a sample during this run's turn, and looks for dead ranks during the others'."""

    def steps_until_due(self, most: int) -> int:
        """Returns how long the next turn may be, if it is not to pass an evaluation or a save."""
        return most

    def is_time_to_save(self) -> bool:
        return False

    def between_turns(self, tick: Tick, time_to_save: bool) -> None: ...

    def save(self, tick: Tick) -> None: ...

    def conclude(self, tick: Tick) -> None:
        """Does whatever follows the last step while all runs are still alive."""

    def finish(self, tick: Tick) -> None:
        """Lets the run's processes exit, and ends the run as completed."""

    def kill(self) -> None:
        """Ends whichever of the run's processes are left."""

    def end(self, status: Status, error: str | None = None, cause: Cause | None = None) -> None:
        if self.status != "running":
            return
        error = error and redaction.hide(error)
        self.status, self.error, self.cause, t = status, error, cause, round(self.seconds, 4)
        with self.on_end:
            self.kill()  # this comes first, so that the other hosts' last events are here
            with suppress(OSError):  # without an end, the run counts as interrupted
                (self.folder / ".reserve").unlink(missing_ok=True)
                self._record_throttling()
                self.events.record(End(status, t, error, cause))
                self.events.sync()
                self.end_is_stored = True
            self.events.close()
            if self.sampler:
                self.sampler.close()
        pack(self.folder)
        logs.catch_up_all(self.folder)

    def _record_throttling(self) -> None:
        now, then = limits.throttled_periods(), self._periods
        throttled, periods = now[0] - then[0], now[1] - then[1]
        if throttled > 0:
            self.events.write("quota", throttled_periods=throttled, periods=periods)
        if throttled > _THROTTLED_SHARE * periods > 0:
            text = (
                "The CPU quota paused the training in more than a tenth of its periods, so it was "
                "slower than these cores can be. Use fewer threads or workers, or raise the quota."
            )
            self.events.write("note", text=text)

    def outcome(self) -> str:
        if self.error:
            return f"{self.title} {self.status}: {self.error}"
        rate = self.progress().samples_per_second
        speed = f", {units.number(rate)} samples/s" if rate else ""
        return f"{self.title} {self.status} after {units.duration(self.seconds)}{speed}"

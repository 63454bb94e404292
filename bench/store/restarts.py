"""Joins the launches of a resumed run into one list of events, in which each step occurs once."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from bench.store import events as ev
from bench.store.replay import read_events
from bench.wire.events import Peaks, Phase

LOST = "lost"
"""The phase from a launch's last useful checkpoint until its end."""


def launch_folders(run: Path) -> list[Path]:
    """The run's own folder holds its first launch."""
    numbers = (path.name.removeprefix("restart-") for path in run.glob("restart-*"))
    return [run, *(run / f"restart-{n}" for n in sorted(int(n) for n in numbers if n.isdecimal()))]


def next_launch_folder(run: Path) -> Path:
    last = launch_folders(run)[-1]
    return run / f"restart-{1 if last == run else int(last.name.removeprefix('restart-')) + 1}"


def read_launches(run: Path, workers: int) -> ev.Events:
    first, *later = (read_events(folder, workers) for folder in launch_folders(run))
    # A launch that was killed before its first event did nothing.
    later = [launch for launch in later if launch.resumed or launch.end]
    return _joined([first, *later]) if later else first


def _joined(launches: Sequence[ev.Events]) -> ev.Events:
    last, starts = launches[-1], [each.resumed.step if each.resumed else 0 for each in launches]
    whole = ev.Events(
        ranks=[ev.RankEvents(trained=rank.trained, peaks=rank.peaks) for rank in last.ranks],
        quality=last.quality,
        damage=list(last.damage),
    )
    elapsed = 0.0
    for number, launch in enumerate(launches):
        kept = min(starts[number + 1 :], default=np.inf)
        _add_steps(whole, launch, kept, from_the_start=starts[number] == 0)
        _add_samples(whole, launch, elapsed)
        whole.evaluations += [each for each in launch.evaluations if each.step <= kept]
        whole.checkpoints += [each for each in launch.checkpoints if each.step <= kept]
        whole.notes += launch.notes
        phases, end = launch.phases, _last_seen(launch)
        if launch is not last:
            phases = _until_lost(launch, kept, starts[number], end)
        if launch is not last and kept > starts[number]:
            whole.damage += [text for text in launch.damage if "launcher.jsonl" in text]
            for rank, part in zip(whole.ranks, launch.ranks, strict=True):
                rank.peaks = rank.peaks and _higher(rank.peaks, part.peaks_so_far)
        whole.phases += [Phase(name=phase.name, t=elapsed + phase.t) for phase in phases]
        if launch.resumed:
            before = launches[number - 1].end
            whole.restarts.append(ev.Restart(launch.resumed, before, _stepped(launch, kept)))
        if launch is last and last.end:
            whole.end = replace(last.end, t=elapsed + end)
        elapsed += end
    whole.evaluations = list({each.step: each for each in whole.evaluations}.values())
    used = {min(starts[number:]) for number in range(len(starts))} - {0}
    if used - {each.step for each in whole.checkpoints} or any(
        np.count_nonzero(rank.steps["step"] <= starts[-1]) != starts[-1] for rank in whole.ranks
    ):
        whole.damage.append(f"the events before the restart at step {starts[-1]} are cut off")
    return whole


def _higher(peaks: Peaks, earlier: Peaks | None) -> Peaks:
    before = asdict(earlier) if earlier else {}
    higher = {key: size for key, size in before.items() if (size or 0) > (getattr(peaks, key) or 0)}
    return replace(peaks, **higher)


def _add_steps(whole: ev.Events, launch: ev.Events, kept: float, from_the_start: bool) -> None:
    turns = max((rank.steps["turn"].max(initial=0) for rank in whole.ranks), default=0)
    for rank, part in zip(whole.ranks, launch.ranks, strict=True):
        steps = part.steps[part.steps["step"] <= kept]
        steps["turn"] += turns
        rank.steps = np.concatenate([rank.steps, steps])
        if from_the_start:  # only there does its digest show the initial weights
            rank.start = part.start


def _add_samples(whole: ev.Events, launch: ev.Events, elapsed: float) -> None:
    for host, samples in launch.hosts.items():
        later = samples.copy()
        later["t"] += elapsed
        whole.hosts[host] = np.concatenate([whole.hosts.get(host, later[:0]), later])
    whole.add_gpus(launch.gpus)


def _until_lost(launch: ev.Events, kept: float, start: int, end: float) -> list[Phase]:
    training = (phase.t for phase in launch.phases if phase.name == "training")
    saved = (each.t for each in launch.checkpoints if start < each.step <= kept)
    useful = max(saved, default=next(training, end))
    return [*(phase for phase in launch.phases if phase.t < useful), Phase(name=LOST, t=useful)]


def _stepped(launch: ev.Events, kept: float) -> bool:
    return any((rank.steps["step"] <= kept).any() for rank in launch.ranks)


def _last_seen(launch: ev.Events) -> float:
    """A launch that was killed has no end, but it was sampled about once a second until then."""
    if launch.end:
        return launch.end.t
    times = [each.t for each in launch.phases] + [each.t for each in launch.checkpoints]
    return float(max([*times, launch.samples["t"].max(initial=0)]))

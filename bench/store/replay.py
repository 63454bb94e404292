"""Read a run's event files back. A damaged line or file is named, and costs only itself."""

import contextlib
import errno
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from bench.store import events as ev
from bench.store import lines, packed
from bench.store.lines import Parsed
from bench.wire import events as wire

_LARGE_BYTES = 2**18
"""Below this, parsing is quick enough to need no cache."""
_MOST_BYTES = 2**30
_adapter = functools.cache(TypeAdapter)


def read_events(folder: Path, workers: int) -> ev.Events:
    events = ev.Events()
    # The launcher's file first: if it says the run has ended, the others are whole.
    _replay(folder / "events/launcher.jsonl", events, ev.RankEvents())
    _replay(folder / "events/log.jsonl", events, ev.RankEvents())
    for path in sorted(folder.glob("events/host-*.jsonl")):
        host = _replay(path, events, ev.RankEvents())
        events.hosts[path.stem] = host.samples
        events.add_gpus(host.gpus)
    for number in range(workers):
        rank = ev.RankEvents()
        rank.steps = _replay(folder / f"events/rank-{number}.jsonl", events, rank).steps
        events.ranks.append(rank)
    if events.end and events.end.status == "completed":
        events.damage += [
            f"events/rank-{number}.jsonl is cut off or missing"
            for number, rank in enumerate(events.ranks)
            if rank.peaks is None
        ]
    return events


def pids_by_gpu(folder: Path, ranks: Iterable[int]) -> dict[str, list[int]]:
    pids: dict[str, list[int]] = {}
    for number in ranks:
        _replay(folder / f"events/rank-{number}.jsonl", ev.Events(), rank := ev.RankEvents())
        if rank.start and rank.start.gpu_uuid:
            pids.setdefault(rank.start.gpu_uuid, []).append(rank.start.pid)
    return pids


def pack(folder: Path) -> None:
    """Saves an ended run's events in parsed form. That only saves time, so errors are ignored."""
    with contextlib.suppress(OSError):
        for path in (folder / "events").glob("*.jsonl"):
            if _LARGE_BYTES <= path.stat().st_size <= _MOST_BYTES:
                packed.save(path, lines.parse(path))


def _replay(path: Path, events: ev.Events, rank: ev.RankEvents) -> Parsed:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise OSError(errno.EFBIG, "it is larger than 1 GiB")
        parsed = packed.load(path) or lines.parse(path)
    except FileNotFoundError:
        return Parsed()
    except OSError as error:
        events.damage.append(f"events/{path.name} cannot be read ({error.strerror})")
        return Parsed()
    bad = parsed.bad_lines
    for number, fields in parsed.others:
        try:
            _take(fields, events, rank)
        except lines.UNREADABLE:
            bad.append(number)
    if bad:
        events.damage.append(
            f"events/{path.name} has {len(bad)} unreadable lines, first line {min(bad)}"
        )
    return parsed


def _checked(kind: Any, fields: dict[str, Any]) -> Any:
    return _adapter(kind).validate_python(fields)


def _take(fields: dict[str, Any], events: ev.Events, rank: ev.RankEvents) -> None:
    match fields["event"]:
        case "phase":
            events.phases.append(_checked(wire.Phase, fields))
        case "quality":
            events.quality = _checked(wire.Quality, fields)
        case "end":
            events.end = _checked(wire.End, fields)
        case "evaluation":
            events.evaluations.append(_checked(wire.Evaluation, fields))
        case "checkpoint":
            events.checkpoints.append(_checked(wire.Checkpoint, fields))
        case "resumed":
            events.resumed = _checked(wire.Resumed, fields)
        case "cut_short":
            events.cut_short = True
        case "note":
            events.notes.append(str(fields["text"]))
        case "totals":
            events.totals = ev.Totals(**fields)
        case "series":
            events.series[fields["name"]] = ev.Points(**fields)
        case "scores":
            events.scores[fields["name"]] = ev.Points(**fields)
        case "start":
            rank.start = _checked(wire.Start, fields)
        case "probed":
            rank.probed.append(_checked(wire.Probed, fields))
        case "off_clock":
            rank.off_clock.append(_checked(wire.OffClock, fields))
        case "inherited":
            rank.inherited = _checked(wire.Inherited, fields)
        case "left_in_eval":
            rank.left_in_eval = _checked(wire.LeftInEval, fields)
        case "helped":
            rank.helped = _checked(wire.Helped, fields)
        case "waited":
            rank.waited.append(_checked(wire.Waited, fields))
        case "trained":
            rank.trained = _checked(wire.Trained, fields)
        case "peaks":
            rank.peaks = _checked(wire.Peaks, fields)
        case "peaks_so_far":
            rank.peaks_so_far = _checked(wire.Peaks, fields)

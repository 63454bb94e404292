"""Finds and reads the ledgers of an arm's profile."""

import gzip
import zlib
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from bench.store.replay import read_events
from bench.store.schema import RunRecord
from bench.store.write import slug
from bench.wire.ledger import LEDGER_FILE, Ledger

PROFILES_FOLDER = "profiles"
_MOST_BYTES = 2**27


def folder_of(run: Path, record: RunRecord) -> Path | None:
    """Returns where the profile of this run's arm would be."""
    if record.label not in record.arms:
        return None
    name = f"{record.arms.index(record.label) + 1}-{slug(record.label)}"
    return run.parent / PROFILES_FOLDER / name


def read_ledgers(folder: Path, workers: int) -> list[Ledger]:
    """Returns each rank's ledger, or none unless all are whole. A step in which the script
    evaluated or saved is left out, as it is from its speed."""
    adapter, ledgers = TypeAdapter(Ledger), []
    for rank in range(workers):
        try:
            with gzip.open(folder / LEDGER_FILE.format(rank=rank)) as file:
                ledgers.append(adapter.validate_json(file.read(_MOST_BYTES)))
        except (OSError, EOFError, zlib.error, ValidationError):
            return []
    ranks = read_events(folder, workers).ranks
    interrupted = {each.step for rank in ranks for each in rank.off_clock}
    for ledger in ledgers:
        ledger.steps = [step for step in ledger.steps if step.number not in interrupted]
    return ledgers if all(map(_is_consistent, ledgers)) else []


def _is_consistent(ledger: Ledger) -> bool:
    entries, operators = set(range(len(ledger.entries))), set(range(len(ledger.operators)))
    return all(
        entries >= step.seconds.keys() and operators >= step.calls.keys() for step in ledger.steps
    )

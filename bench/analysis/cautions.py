"""Warnings that cast doubt on a measurement. The run, the verdict and the report all give them."""

import itertools
from collections.abc import Mapping

from bench.analysis.notes import Note
from bench.analysis.resources import Load, energy_over_power
from bench.analysis.summary import Summary
from bench.analysis.switches import slowing_switches
from bench.store.read import Run

_THROTTLED_SHARE = 0.1
_ENERGY_DISAGREEMENT = 0.3


def cautions(run: Run, used: Load) -> list[Note]:
    """Those that any kind of run can draw. They come from what was stored, so old runs do too."""
    record = run.record
    found = [Note.of("stored_text", text=text) for text in (*record.notes, *run.events.notes)]
    found += slowing_switches(record.controls.get("inherited_variables", {}) | record.env)
    if used.nvml_foreign_processes:
        found.append(Note.of("foreign_process"))
    if (used.nvml_throttled_share or 0) > _THROTTLED_SHARE:
        found.append(Note.of("throttled", counts_power_cap=counts_power_cap(used)))
    if (ratio := energy_over_power(run.events)) and abs(ratio - 1) > _ENERGY_DISAGREEMENT:
        found.append(Note.of("energy_mismatch", ratio=ratio))
    is_command = record.origin and record.source == "measured"
    on_gpu_host = any(host.gpus for host in record.hosts)
    unseen = run.status == "completed" and not used.nvml_peak_process_memory_bytes
    if is_command and on_gpu_host and unseen:
        found.append(Note.of("gpu_unseen", sampled=len(run.events.gpus) > 0))
    return found


def counts_power_cap(figures: Load | Summary) -> bool:
    """Whether it was throttled by the account of a release that did not tell the cap apart."""
    return bool(figures.nvml_throttled_share) and figures.nvml_power_capped_share is None


def same_packages(packages_by_python: Mapping[str, Mapping[str, str]]) -> list[Note]:
    """A warning for each two interpreters in which no package has another version.

    Give each interpreter's path with the versions of its packages. Arms are given different
    interpreters to test an upgrade, and such a pair tests none.
    """
    pairs = itertools.combinations(sorted(packages_by_python.items()), 2)
    return [
        Note.of("same_packages", a=a, b=b, extra=sorted(first.keys() ^ second.keys()))
        for (a, first), (b, second) in pairs
        if all(first[name] == second[name] for name in first.keys() & second.keys())
    ]

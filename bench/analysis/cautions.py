"""Warnings that cast doubt on a measurement. The run, the verdict and the report all give them."""

import itertools
from collections.abc import Mapping

from bench import units
from bench.analysis.load import Load, energy_over_power
from bench.analysis.summary import Summary
from bench.analysis.switches import slowing_switches
from bench.store.read import Run

POWER_CAP_COUNTED = (
    "Runs of an earlier bench also count the software power cap as throttling, although it is "
    "normal for a busy card."
)
_THROTTLED_SHARE = 0.1
_ENERGY_DISAGREEMENT = 0.3
_PACKAGES_NAMED = 3


def cautions(run: Run, used: Load) -> list[str]:
    """Those that any kind of run can draw. They come from what was stored, so old runs do too."""
    record = run.record
    found = [*record.notes, *run.events.notes]
    found += slowing_switches(record.controls.get("inherited_variables", {}) | record.env)
    if used.nvml_foreign_processes:
        found.append("Another process used the GPU during training. Run again on an idle card.")
    if (used.nvml_throttled_share or 0) > _THROTTLED_SHARE:
        advice = "Check its cooling and its power supply."
        if counts_power_cap(used):
            advice = f"{POWER_CAP_COUNTED} This is such a run, so it may be no fault."
        found.append(f"The GPU was throttled during training. {advice}")
    if (ratio := energy_over_power(run.events)) and abs(ratio - 1) > _ENERGY_DISAGREEMENT:
        found.append(
            f"The GPU's energy counter gives much {'more' if ratio > 1 else 'less'} than its power "
            "readings add up to. One of the two sensors is wrong, so quote neither figure."
        )
    is_command = record.origin and record.source == "measured"
    on_gpu_host = any(host.gpus for host in record.hosts)
    unseen = run.status == "completed" and not used.nvml_peak_process_memory_bytes
    if is_command and on_gpu_host and unseen:
        what = "GPU memory is" if len(run.events.gpus) else "GPU memory, power and energy are"
        found.append(
            f"The driver did not show what the command used of a GPU, so its {what} unknown. "
            "Either it used none, or its process IDs are hidden: in a container, use --pid=host."
        )
    return list(dict.fromkeys(found))


def counts_power_cap(figures: Load | Summary) -> bool:
    """Whether it was throttled by the account of a release that did not tell the cap apart."""
    return bool(figures.nvml_throttled_share) and figures.nvml_power_capped_share is None


def same_packages(packages_by_python: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A warning for each two interpreters in which no package has another version.

    Give each interpreter's path with the versions of its packages. Arms are given different
    interpreters to test an upgrade, and such a pair tests none.
    """
    warnings = []
    for (a, first), (b, second) in itertools.combinations(sorted(packages_by_python.items()), 2):
        if any(first[name] != second[name] for name in first.keys() & second.keys()):
            continue
        apart = ""
        if extra := sorted(first.keys() ^ second.keys()):
            names = ", ".join(extra[:_PACKAGES_NAMED]) + ", ..." * (len(extra) > _PACKAGES_NAMED)
            apart = f", apart from {units.count(len(extra), 'package')} in only one ({names})"
        warnings.append(
            f"{a} and {b} have the same packages at the same versions{apart}. If this is meant "
            "to test an upgrade, check each arm's python=."
        )
    return warnings

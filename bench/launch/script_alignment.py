"""The launches in which a script gets the baseline's weights and samples."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from bench.analysis.probe_events import read_script_probe
from bench.launch.script_probes import AlignedRun
from bench.parity.replaying import (
    count_factors,
    have_other_inputs,
    have_same_samples,
    places_to_replay,
)
from bench.store.schema import Probe
from bench.wire.observed import Observation, ObserverConfig, Replayed
from bench.worker.reaper import delete

Launch = Callable[[ObserverConfig], AlignedRun]


class Alignment:
    """What the baseline leaves for the others is a draft, until all of its launches are done."""

    def __init__(self, baseline: Path, launch: Launch) -> None:
        self._baseline, self._launch = baseline, launch
        self._first = baseline / "observed.json"

    def run(self, config: ObserverConfig) -> tuple[AlignedRun, Probe | None]:
        run, config = self._until_it_fits(config)
        if run.status != "completed":
            return run, None
        probe = self._read(run)
        assert probe.observed
        tapes = self._baseline / ("own-tapes" if self._first.exists() else "tapes.draft")
        delete(tapes)
        tapes.mkdir()
        for file in run.folder.glob("tape-*.pt"):
            shutil.move(file, tapes)
        if self._first.exists():
            return run, self._replayed(config, probe.observed) or probe
        draft = self._first.with_name(f"{self._first.name}.draft")
        draft.write_text(json.dumps(dataclasses.asdict(probe.observed)))
        return run, probe

    def keep(self) -> None:
        """The first script to get this far is the baseline."""
        for draft in self._baseline.glob("*.draft"):
            draft.rename(draft.with_suffix(""))

    def _until_it_fits(self, config: ObserverConfig) -> tuple[AlignedRun, ObserverConfig]:
        run = self._afresh(config)
        if run.is_out_of_memory and not run.compared_layers:
            run = self._afresh(config := replace(config, offloads_activations=True))
        is_a_fault = run.fault and not run.is_out_of_memory
        if run.status == "failed" and run.used_autocast and not (is_a_fault or run.compared_layers):
            # Some kernels have no fp32 version, and fp32 activations may not fit.
            run = self._afresh(config := replace(config, keeps_autocast=True))
        if run.status == "failed" and run.compared_layers:
            # A model may rely on getting back the very tensor that it passed to a module.
            run = self._afresh(config := replace(config, compares_layers=False))
        return run, config

    def _replayed(self, config: ObserverConfig, own: Observation) -> Probe | None:
        """A script may not survive other samples than its own. Then its first launch stands."""
        first = TypeAdapter(Observation).validate_json(self._first.read_text())
        for place in places_to_replay(first, own):
            folder = str(Path(config.folder, f"replayed-at-{place}"))
            probe = self._replay(replaying := replace(config, folder=folder, replays_at=place))
            if not (probe and probe.observed and have_same_samples(first, probe.observed, place)):
                continue
            if factors := count_factors(first, own, probe.observed):
                probe = self._replay(replace(replaying, count_factors=factors))
                probe = probe and _with_corrected_losses(probe, factors)
            if probe and (seen := probe.observed) and seen.replayed:
                seen.replayed.own_samples = [each for step in own.steps for each in step.samples]
                seen.replayed.other_inputs = have_other_inputs(first, own)
                seen.repeated_share, seen.obstacles = own.repeated_share, own.obstacles
                seen.is_packed, seen.stream_samples = own.is_packed, own.stream_samples
                return probe
        return None

    def _replay(self, config: ObserverConfig) -> Probe | None:
        run = self._afresh(config)
        return self._read(run) if run.status == "completed" else None

    def _afresh(self, config: ObserverConfig) -> AlignedRun:
        delete(Path(config.folder))
        for draft in self._baseline.glob("*.draft"):  # a failed launch has left it
            delete(draft)
        return self._launch(config)

    @staticmethod
    def _read(run: AlignedRun) -> Probe:
        probe = read_script_probe(run.folder, run.script.workers)
        return probe.model_copy(update={"has_helpers": run.had_helpers})


def _with_corrected_losses(probe: Probe, factors: Sequence[float]) -> Probe:
    """A loss is noted as the script computed it, before any factor."""
    seen, both = probe.observed, zip(probe.steps, factors, strict=False)
    assert seen
    for fresh, factor in zip(
        (seen.stirred, seen.by_layer), factors[len(probe.steps) :], strict=False
    ):
        if fresh:
            fresh.loss *= factor
    seen.replayed = Replayed("model", changed_counts=False)
    steps = [step.model_copy(update={"loss": step.loss * factor}) for step, factor in both]
    return probe.model_copy(update={"steps": steps})

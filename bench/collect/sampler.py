"""Sample one run's ranks and their GPUs from outside, during that run's own turns."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import psutil

from bench.collect.nvml import Nvml, Others
from bench.wire.events import EventFile

SAMPLE_SECONDS = 0.5


class Sampler:
    def __init__(
        self,
        events: EventFile,
        pids: Sequence[int],
        nvml: Nvml | None,
        shares_devices: bool,
        script_pids: Callable[[], Collection[int]] | None = None,
    ) -> None:
        """`script_pids` lists all that a script has started, be it a rank or not."""
        self._script_pids = script_pids
        self._events, self._nvml, self._shares_devices = events, nvml, shares_devices
        self._ranks = [psutil.Process(pid) for pid in pids]
        self._gpus: Mapping[str, Collection[int]] = {}
        self._energy_joules: dict[str, float | None] = {}
        self._counters: dict[str, float | None] = {}
        self.largest_memory_bytes: int | None = None
        """The memory of the largest rank in the latest sample."""

    def watch_gpus(self, pids_by_uuid: Mapping[str, Collection[int]]) -> None:
        """NVML and CUDA number the cards differently, so the ranks name theirs by UUID."""
        self._gpus = pids_by_uuid if self._nvml else {}
        self._energy_joules = dict.fromkeys(self._gpus, 0.0)
        self.begin_turn()

    def follow(self, pids: Sequence[int]) -> None:
        """Tracks a command's processes, which come and go, and do not say which GPUs they use."""
        self._ranks = []
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                self._ranks += [process] if _usage(process) else []
        if self._nvml:
            found = self._nvml.pids_by_gpu(pids)
            for uuid in found.keys() - self._gpus.keys():
                self._energy_joules[uuid] = 0.0
                self._counters[uuid] = self._nvml.energy_joules(uuid)
            self._gpus = {**self._gpus, **found}

    def begin_turn(self) -> None:
        if self._nvml:
            self._counters = {uuid: self._nvml.energy_joules(uuid) for uuid in self._gpus}

    def count_energy(self) -> None:
        """Add what the cards have used since the turn began, or since this was last called."""
        earlier = self._counters
        self.begin_turn()
        for uuid, total in self._energy_joules.items():
            before, now = earlier[uuid], self._counters[uuid]
            if total is None or before is None or now is None or now < before:
                self._energy_joules[uuid] = None
            else:
                self._energy_joules[uuid] = total + now - before

    def sample(self, t: float, phase: str, siblings: Sequence["Sampler"]) -> None:
        usage = [_usage(rank) for rank in self._ranks]
        known = [rank for rank in usage if rank]
        self.largest_memory_bytes = max((memory for memory, _ in known), default=None)
        self.count_energy()
        self._events.write(
            "sample",
            t=round(t, 4),
            phase=phase,
            rank_memory_bytes=[rank and rank[0] for rank in usage],
            cpu_seconds=sum(seconds for _, seconds in known) if known == usage else None,
            gpus=self._read_gpus(siblings) if self._gpus else [],
        )

    def close(self) -> None:
        self._events.close()

    def _read_gpus(self, siblings: Sequence["Sampler"]) -> list[dict[str, Any]]:
        script_pids, script_ranks = set[int](), set[int]()
        for run in (self, *siblings):
            if run._script_pids:
                script_pids.update(run._script_pids())
                script_ranks.update(*run._gpus.values())
        readings = []
        for uuid, own in self._gpus.items():
            beside = [pid for sibling in siblings for pid in sibling._gpus.get(uuid, ())]
            elsewhere = len(script_ranks.difference(own, beside))
            readings.append(self._read_gpu(uuid, Others(beside, script_pids, elsewhere)))
        return readings

    def _read_gpu(self, uuid: str, others: Others) -> dict[str, Any]:
        assert self._nvml
        fields = dataclasses.asdict(self._nvml.read(uuid, self._gpus[uuid], others))
        fields["energy_joules"] = self._energy_joules[uuid]
        if self._shares_devices:
            fields["device_memory_bytes"] = None  # it would hold the idle arms' memory too
        return fields


def _usage(process: psutil.Process) -> tuple[int, float] | None:
    try:
        with process.oneshot():
            memory, times = process.memory_info().rss, process.cpu_times()
    except psutil.Error:
        return None
    seconds = times.user + times.system + times.children_user + times.children_system
    return (memory, seconds) if memory else None

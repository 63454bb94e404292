"""Read GPUs through NVML. Any query may be refused; its figure is then None, and nothing raises."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pynvml

# The clock event reasons that mean a fault: hardware slowdown, software and hardware thermal
# slowdown, and the power brake. Idling and clocks that an administrator chose are left out.
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
# The software power cap only keeps the clocks within the card's power limit. A busy card is there
# much of the time, and the faster of two arms more often, so it is recorded apart.
_POWER_CAP = 0x04


@dataclass(frozen=True)
class GpuReading:
    """One sample of one GPU. An unknown figure is None, never 0."""

    uuid: str
    device_memory_bytes: int | None = None
    """Covers the whole card or MIG instance. Drivers without memory v2 add their own reserve."""
    process_memory_bytes: int | None = None
    """Covers only the run's own ranks."""
    utilisation_percent: float | None = None
    power_watts: float | None = None
    energy_joules: float | None = None
    """The card's total since the driver was loaded. Only Volta and later cards have it."""
    throttled: bool | None = None
    foreign_processes: int | None = None
    """Compute processes that are not bench's. A desktop's display server is not counted."""
    power_capped: bool | None = None


@dataclass(frozen=True)
class Others:
    """The processes that are bench's too, apart from a run's own ranks on a GPU."""

    sibling_pids: Collection[int] = ()
    """The other arms' ranks on this GPU. Each holds a CUDA context there."""
    script_pids: Collection[int] = ()
    """All processes of all scripts. Any of them may open a context on any GPU."""
    script_ranks_elsewhere: int = 0
    """How many of those are ranks on another GPU. Many leave a context on the first one too."""


_NO_OTHERS = Others()


@dataclass(frozen=True)
class _Handles:
    device: object
    card: object
    """Differs from `device` for a MIG instance: only its card has power, energy and clocks."""


class Nvml:
    """Reads GPUs by UUID, because NVML and CUDA may number them differently."""

    def __init__(self) -> None:
        self._handles: dict[str, _Handles] = {}
        self._closed = False
        self._pids_are_ours = False

    @classmethod
    def open(cls) -> "Nvml | None":
        """Returns None if there is no working driver."""
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return None
        return cls()

    def driver_version(self) -> str | None:
        version: str | None = self._ask("nvmlSystemGetDriverVersion")
        return version or None

    def read(self, uuid: str, own_pids: Collection[int], others: Others = _NO_OTHERS) -> GpuReading:
        """`own_pids` are the run's ranks on this GPU."""
        handles = self._find(uuid)
        if handles is None:
            return GpuReading(uuid)
        memory = self._ask("nvmlDeviceGetMemoryInfo", handles.device, pynvml.nvmlMemory_v2)
        if memory is None:
            memory = self._ask("nvmlDeviceGetMemoryInfo", handles.device)
        rates = self._ask("nvmlDeviceGetUtilizationRates", handles.device)
        reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons", handles.card)
        if reasons is None:  # its name in older drivers
            reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", handles.card)
        own_bytes, foreign = self._processes(handles.device, set(own_pids), others)
        return GpuReading(
            uuid=uuid,
            device_memory_bytes=None if memory is None else memory.used,
            process_memory_bytes=own_bytes,
            utilisation_percent=None if rates is None else float(rates.gpu),
            power_watts=_from_milli(self._ask("nvmlDeviceGetPowerUsage", handles.card)),
            energy_joules=self.energy_joules(uuid),
            throttled=None if reasons is None else bool(reasons & _SLOWDOWNS),
            foreign_processes=foreign,
            power_capped=None if reasons is None else bool(reasons & _POWER_CAP),
        )

    def energy_joules(self, uuid: str) -> float | None:
        """Reads the energy counter, which takes a single query once the GPU has been found."""
        handles = self._find(uuid)
        if handles is None:
            return None
        return _from_milli(self._ask("nvmlDeviceGetTotalEnergyConsumption", handles.card))

    def pids_by_gpu(self, pids: Collection[int]) -> dict[str, list[int]]:
        """Finds the whole cards that these processes use, or none if a container hides PIDs."""
        found = {}
        for index in range(self._ask("nvmlDeviceGetCount") or 0):
            card = self._ask("nvmlDeviceGetHandleByIndex", index)
            uuid = card and self._ask("nvmlDeviceGetUUID", card)
            if uuid and (own := [p.pid for p in self._listed(card) or () if p.pid in pids]):
                found[uuid] = own
        return found

    def close(self) -> None:
        self._ask("nvmlShutdown")
        self._closed = True

    def _find(self, uuid: str) -> _Handles | None:
        # torch gives the UUID without the prefix that tells a card from a MIG instance.
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        if bare in self._handles:
            return self._handles[bare]
        if (card := self._ask("nvmlDeviceGetHandleByUUID", f"GPU-{bare}")) is not None:
            self._handles[bare] = _Handles(card, card)
        elif (instance := self._ask("nvmlDeviceGetHandleByUUID", f"MIG-{bare}")) is not None:
            card = self._ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", instance)
            self._handles[bare] = _Handles(instance, instance if card is None else card)
        return self._handles.get(bare)

    def _processes(
        self, device: object, own: set[int], others: Others
    ) -> tuple[int | None, int | None]:
        """Gives the memory of `own`, and the count of processes that are not bench's."""
        listed = self._listed(device)
        if listed is None:
            return None, None
        ours = own.union(others.sibling_pids)
        # Remember this, so that another process is not taken for a rank that has just exited.
        self._pids_are_ours |= any(process.pid in ours for process in listed)
        if self._pids_are_ours:
            mine = [process.usedGpuMemory for process in listed if process.pid in own]
            strangers = {process.pid for process in listed}.difference(ours, others.script_pids)
            return _total(mine), len(strangers)
        # In a container the driver may list the host's PIDs, which leaves only their number to
        # go by. Or it hides processes: a list too short to hold our ranks says nothing of others.
        surplus = len(listed) - len(ours)
        if surplus < 0:
            return None, None
        if surplus > others.script_ranks_elsewhere:
            return None, surplus - others.script_ranks_elsewhere
        if surplus:  # they may be a script's own ranks, or not
            return None, None
        alone = len(listed) == len(own)
        return _total([process.usedGpuMemory for process in listed]) if alone else None, 0

    def _listed(self, device: object) -> Any:
        listed = self._ask("nvmlDeviceGetComputeRunningProcesses_v3", device)
        if listed is None:
            listed = self._ask("nvmlDeviceGetComputeRunningProcesses_v2", device)
        return listed

    def _ask(self, function: str, *arguments: object) -> Any:
        """Calls a function by name, since the binding's releases differ. Failure gives None."""
        if self._closed or not hasattr(pynvml, function):
            return None
        try:
            return getattr(pynvml, function)(*arguments)
        except pynvml.NVMLError:
            return None


def _from_milli(value: int | None) -> float | None:
    # A card that is switched on never draws nothing: 0 means that it has no sensor.
    return value / 1000 if value else None


def _total(sizes: list[int | None]) -> int | None:
    # A CUDA context always takes memory: 0 means that the driver would not say.
    return sum(filter(None, sizes)) if sizes and all(sizes) else None

"""A rank's peak memory, without the whole copies of the state that only bench makes."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


class PeakMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._earlier: dict[str, int | None] = {}

    def read(self) -> dict[str, int | None]:
        # getrusage would not do, since its peak carries over from the parent process.
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        device, on_gpu = self._device, self._device.type == "cuda"
        now = {
            "host_bytes": int(peak[1]) * 1024 if peak else None,
            "gpu_reserved_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else None,
            "gpu_allocated_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else None,
        }
        return {key: size and max(size, self._earlier.get(key) or 0) for key, size in now.items()}

    @contextmanager
    def excluding(self) -> Iterator[None]:
        self._earlier = self.read()
        yield
        self.reset()

    def reset(self) -> None:
        with suppress(OSError, AttributeError):  # without glibc, or in a sandbox, it all counts
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)

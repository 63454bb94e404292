"""A stand-in NVIDIA driver library, which the real `pynvml` binding loads in place of NVML.

driver = build_standin(tmp_path)
driver.set_gpus(Gpu("GPU-aaaa", used_bytes=2**30, processes={os.getpid(): 2**29}))
driver.load(monkeypatch)    # for this process; give a subprocess `driver.env` instead
"""

import ctypes
import dataclasses
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pynvml
import pytest

DRIVER_VERSION = "580.65.06"
_NOT_AVAILABLE = 2**64 - 1


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A card or a MIG instance, in NVML's own units. A figure that is None is not supported."""

    uuid: str
    """With its `GPU-` or `MIG-` prefix."""
    used_bytes: int | None = None
    reserved_bytes: int | None = None
    utilisation_percent: int | None = None
    power_milliwatts: int | None = None
    energy_millijoules: int | None = None
    clock_reasons: int | None = None
    processes: Mapping[int, int | None] | None = None
    """Bytes by PID."""
    mig_parent: str | None = None
    error_code: int | None = None
    """An NVML error that every query of this GPU returns."""


@dataclasses.dataclass(frozen=True)
class StandIn:
    folder: Path

    @property
    def env(self) -> dict[str, str]:
        """The variables with which a subprocess finds the stand-in."""
        path = filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")])
        return {"LD_LIBRARY_PATH": os.pathsep.join(path), "NVML_STANDIN_STATE": str(self.folder)}

    def load(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """Have this process's binding use the stand-in until the test ends."""
        # The loader reads LD_LIBRARY_PATH only at start-up, and the binding keeps what it loaded.
        monkeypatch.setenv("NVML_STANDIN_STATE", str(self.folder))
        monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(str(self.folder / name)))
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def set_gpus(self, *gpus: Gpu) -> None:
        """Set the GPUs at NVML's indices 0, 1, ... A sampler that is running sees the change."""
        for index, gpu in enumerate(gpus):
            figures = dataclasses.asdict(gpu)
            if gpu.processes is not None:
                figures["processes"] = "\n".join(
                    f"{pid} {_NOT_AVAILABLE if size is None else size}"
                    for pid, size in gpu.processes.items()
                )
            for name, value in figures.items():
                _replace(self.folder / str(index) / name, value)
        _replace(self.folder / str(len(gpus)) / "uuid", None)

    def set_driver(self, version: str | None) -> None:
        """None: the library is installed, but the kernel's driver is not loaded."""
        _replace(self.folder / "driver", version)


def build_standin(parent: Path, *, old_driver: bool = False) -> StandIn:
    """Compile it under `parent`. An old driver lacks memory v2 and the queries' newer names."""
    if shutil.which("cc") is None:
        pytest.skip("the NVML stand-in needs a C compiler")
    standin = StandIn(parent / ("old-nvml" if old_driver else "nvml"))
    standin.folder.mkdir(parents=True)
    source = Path(__file__).with_name("standin.c")
    flags = ["-shared", "-fPIC", "-Wall", *(["-DOLD_DRIVER"] if old_driver else [])]
    subprocess.run(["cc", *flags, source, "-o", standin.folder / "libnvidia-ml.so.1"], check=True)
    standin.set_driver(DRIVER_VERSION)
    return standin


def _replace(file: Path, value: object) -> None:
    if value is None:
        file.unlink(missing_ok=True)
        return
    file.parent.mkdir(exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_text(str(value))
    draft.rename(file)

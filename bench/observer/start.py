"""Installs the observer in a process that has just imported torch.

Launchers and data loader workers come here too. A process only becomes a rank when it steps.
"""

import faulthandler
import json
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench.observer import overrides
from bench.observer.aligned import Aligned
from bench.observer.as_written import Recorder
from bench.observer.instrument import Instrument
from bench.observer.loop import Loop
from bench.observer.patching import AfterImport, around
from bench.observer.resuming import StateRecorder
from bench.observer.timer import Timer
from bench.wire.observed import ObserverConfig, Override


def start(scratch: Path, after_import: AfterImport) -> None:
    config = ObserverConfig(**json.loads((scratch / "config.json").read_text()))
    # The launcher asks a hung process for its stack with this signal.
    stack_file = os.open(scratch / f"stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(signal.SIGUSR2, stack_file)
    if config.moved_ports and torch.distributed.is_available():
        _move_ports(config.moved_ports)
    for fields in config.overrides:
        overrides.apply(Override(**fields), is_aligned=bool(config.baseline))
    instrument = Instrument()
    if config.baseline:
        instrument = Aligned(config, scratch, after_import)
    elif config.checks_resuming:
        instrument = StateRecorder(Path(config.folder), after_import)
    elif config.as_written:
        instrument = Recorder(Path(config.folder), after_import)
    Loop(Timer(config, scratch, after_import), instrument, after_import)


def _move_ports(moved: dict[str, int]) -> None:
    """Arms in lockstep are alive together, and most scripts meet on the same default port."""

    def connect(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        if "port" in named:
            named["port"] = moved.get(str(named["port"]), named["port"])
        else:
            store, host, port, *rest = arguments
            arguments = (store, host, moved.get(str(port), port), *rest)
        original(*arguments, **named)

    around(vars(torch.distributed)["TCPStore"], "__init__", connect)

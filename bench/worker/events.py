"""Append events to a JSON Lines file, each in one write, so that a kill loses at most one."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


class EventFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)

    def write(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, **fields}, separators=(",", ":"))
        self._file.write(line.encode() + b"\n")

    def close(self) -> None:
        self._file.close()

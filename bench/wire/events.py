"""Append events to a JSON Lines file, each in one write, so that a kill loses at most one."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


class EventFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)

    def write(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, **fields}, separators=(",", ":"))
        data = line.encode() + b"\n"
        whole = self._file.tell()
        try:
            while data:  # a disk that fills takes a part without an error
                data = data[self._file.write(data) :]
        except OSError:
            self._file.truncate(whole)  # or the next event would run into this one's stump
            self._file.seek(whole)
            raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

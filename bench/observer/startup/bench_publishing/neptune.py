"""Neptune. What exists on the server is opened read-only, and what is new stays on this machine."""

from __future__ import annotations

import os
from typing import Any

from .hooks import after_import, around, by_name, note_held_back

_SERVICE = "Neptune"


@after_import("neptune")
def _keep_local(neptune: Any) -> None:
    """The debug mode keeps a run in memory. The offline one would fail `run["sys/id"].fetch()`."""

    def create(original: Any, *arguments: Any, **named: Any) -> None:
        named = by_name(original, arguments, named)
        mode = named.get("mode")
        if mode not in ("offline", "debug", "read-only"):
            note_held_back(_SERVICE)
            if str(named.get("with_id")).startswith("OFFLINE"):  # as the debug mode names its runs
                del named["with_id"]
            exists = named.get("with_id") or isinstance(named["self"], neptune.Project)
            mode = "read-only" if exists else "debug"
        original(**{**named, "mode": mode})

    for name in ("Run", "Model", "ModelVersion", "Project"):
        if hasattr(neptune, name):  # a module of the user's may have this name
            around(getattr(neptune, name), "__init__", create)


@after_import("neptune_scale")
def _keep_offline(neptune: Any) -> None:
    def create(original: Any, run: Any, **named: Any) -> None:
        mode = named.get("mode") or os.environ.get("NEPTUNE_MODE")
        if mode != "disabled":
            note_held_back(_SERVICE)
            mode = "offline"
        original(run, **{**named, "mode": mode})

    around(neptune.Run, "__init__", create)

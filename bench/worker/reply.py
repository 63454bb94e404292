"""Calls one function for the launcher in an arm's interpreter, and saves its result as JSON."""

from __future__ import annotations

import json
import os
import pkgutil
import traceback
from pathlib import Path
from typing import Any


def main(function: str, arguments: list[Any], output: str) -> None:
    try:
        reply = {"value": pkgutil.resolve_name(function)(*arguments)}
    except Exception as error:
        traceback.print_exc()
        reply = {"error": f"{type(error).__name__}: {error}"}
    Path(output).write_text(json.dumps(reply))
    os._exit(0)

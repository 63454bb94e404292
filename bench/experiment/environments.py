"""Builds the virtual environments that the nightly gate compares, with venv and pip."""

import platform
import re
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.checksums import file_sha256
from bench.errors import BenchError
from bench.launch.scratch import ScratchFolder
from bench.textfile import read_text

_ERROR_LINES = 12
_INDEX_OPTION = r"(?m)^(?:-[if]|--(?:extra-)?index-url|--find-links|--no-index|--pre)\b.*"
_REQUIREMENT = re.compile(r"([\w.-]+)(?:==| @ )")


def build(folder: Path, requirements: Path, locked: bool) -> None:
    """A locked environment is kept until its file changes; the other is always made anew."""
    python, stamp = folder / "bin/python", folder / "built-from"
    source = f"{file_sha256(requirements)} {platform.python_version()}"
    if locked and python.exists() and stamp.exists() and stamp.read_text() == source:
        return
    _call("venv", [sys.executable, "-m", "venv", "--clear", folder])
    _install(python, ["--requirement", requirements, *indexes_for(requirements)])
    stamp.write_text(source)


def installed(python: Path) -> dict[str, str]:
    """Returns the requirement that installs each package again. bench builds Horovod itself."""
    frozen = subprocess.check_output([python, "-m", "pip", "freeze"], text=True).splitlines()
    found = ((_REQUIREMENT.match(line), line) for line in frozen)
    lines = {re.sub(r"[-_.]+", "-", name[1]).lower(): line for name, line in found if name}
    return {name: line for name, line in lines.items() if name != "horovod"}


def change_packages(python: Path, requirements: Iterable[str], files: Sequence[Path]) -> None:
    """Installs exactly these versions, from the indexes that the user's `files` name."""
    indexes = [line for file in files for line in re.findall(_INDEX_OPTION, read_text(file, 1))]
    indexes += [option for file in files for option in indexes_for(file)]
    with ScratchFolder() as folder:
        (wanted := folder / "requirements.txt").write_text("\n".join([*indexes, *requirements]))
        _install(python, ["--no-deps", "--requirement", wanted])


def indexes_for(requirements: Path) -> list[str]:
    """`pip freeze` writes versions such as torch==2.6.0+cpu, which only PyTorch's index has."""
    builds = re.findall(r"(?m)^torch\w*==\S+\+(cpu|cu\d+|rocm[\d.]+)", read_text(requirements, 1))
    return [
        f"--extra-index-url=https://download.pytorch.org/whl/{each}" for each in sorted({*builds})
    ]


def _install(python: Path, options: Sequence[str | Path]) -> None:
    _call("pip install", [python, "-m", "pip", "install", "--quiet", *options])


def _call(name: str, command: Sequence[str | Path]) -> None:
    """Passes the program's messages on as they come, and puts its error into ours."""
    last_lines: deque[str] = deque(maxlen=_ERROR_LINES)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as child:
        for line in child.stderr or ():
            print(line, end="", file=sys.stderr)
            last_lines.append(line.strip())
    if child.returncode:
        starts = [n for n, line in enumerate(last_lines) if line.lower().startswith("error")]
        error = " ".join([*last_lines][starts[0] if starts else -3 :])
        raise BenchError(f"`{name}` exited with {child.returncode}. {error}")

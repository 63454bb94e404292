"""What bench tells a keeper to start, and where that command's writes go."""

import os
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import quote, unquote

Method = Literal["overlay", "trace"]
SHARED_MEMORY = "/dev/shm"
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
"""They hold devices, such as GPUs, and no files of the user's, apart from SHARED_MEMORY."""
HIDDEN_FILE = "hidden"
"""In a layer's folder, it lists the real paths that the tracer hides, each ended by a zero byte."""
BUSY_FILE = "busy"
"""In a layer's folder, it holds the seconds that the tracer has spent on calls, as a C double."""


@dataclass(frozen=True)
class Confinement:
    """The command sees the real files with a layer on top, which takes all that it changes."""

    method: Method
    layer: str
    """The layer's folder. `upper` says how it is laid out."""
    memory_layer: str
    """A second layer in SHARED_MEMORY, for the changes there."""
    through: dict[str, str] = field(default_factory=dict)
    """Maps each path that the command may really change to the real path that it stands for."""
    used: list[str] = field(default_factory=list)
    """Paths at which the command is likely to write."""

    def upper(self, top: str) -> str:
        """Returns the folder that takes the changes below `top`, in the same arrangement."""
        layer = self.memory_layer if top == SHARED_MEMORY else self.layer
        return f"{layer}/upper/{quote(os.fsencode(top), safe='')}"


def uppers(layer: str) -> dict[str, str]:
    """Finds what `Confinement.upper` has named in a layer, by the `top` that each stands for."""
    names = os.listdir(folder) if os.path.isdir(folder := f"{layer}/upper") else []
    return {unquote(name, errors="surrogateescape"): f"{folder}/{name}" for name in names}


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


@dataclass(frozen=True)
class Order:
    words: list[str]
    folder: str
    env: dict[str, str]
    confinement: Confinement | None

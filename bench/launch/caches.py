"""Knows the caches of downloads and compiled code, which must stay warm between launches."""

import getpass
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

_CACHE_NAME = r"[^/]*cache[^/]*|\.?(hf|huggingface|triton|(torch)?inductor)([-_][^/]*)?"
_CACHE_NAME += "|hub|torch(_extensions)?"
_NAMED_AS_A_CACHE = re.compile(
    rf"(?i)[^/]*/({_CACHE_NAME})|({_CACHE_NAME})/(datasets|xet|modules|kernels)"
)
"""It is matched against the last two parts of a path."""
_USERS_WORK = re.compile(r"checkpoint.*|(?!__init__).*\.(pt|pth|ckpt|safetensors|py|csv|jsonl)")
_PART_OF_A_CACHE = re.compile(
    r".*/(__pycache__|fxgraph|aotautograd)"
    r"|(models|datasets|spaces)--.+/(blobs|refs|snapshots|trees|\.no_exist)"
)
"""This too: Python's and Inductor's folders, and those of a repository from the Hub."""
_CACHE_FILE = re.compile(r"cache-\w+\.arrow|c[a-z2-7]{51}\..+|\w+\.best_config")
"""Rows that `datasets` has mapped, and what Inductor has compiled and tuned."""


def cache_folders(env: Mapping[str, str], cwd: Path) -> list[Path]:
    """Returns where the libraries keep their caches in a script with this environment.

    A variable may name a folder that holds much else, such as /data. That one is left out.
    """

    def folder(default: Path, *variables: str) -> Path:
        given = next((env[name] for name in variables if env.get(name)), default)
        return cwd / os.path.expanduser(given)  # noqa: PTH111 - it never raises

    home = folder(Path("~"), "HOME")
    cache = folder(home / ".cache", "XDG_CACHE_HOME")
    hugging_face = folder(cache / "huggingface", "HF_HOME")
    temporary = folder(Path(tempfile.gettempdir()), "TMPDIR")
    found = [
        folder(hugging_face / "hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
        folder(hugging_face / "datasets", "HF_DATASETS_CACHE"),
        folder(hugging_face / "xet", "HF_XET_CACHE"),
        folder(hugging_face / "modules", "HF_MODULES_CACHE"),
        folder(cache / "torch", "TORCH_HOME") / "hub",
        folder(cache / "torch/kernels", "PYTORCH_KERNEL_CACHE_PATH"),
        folder(cache / "torch_extensions", "TORCH_EXTENSIONS_DIR"),
        folder(folder(home, "TRITON_HOME") / ".triton", "TRITON_CACHE_DIR"),
        folder(temporary / f"torchinductor_{_user_name()}", "TORCHINDUCTOR_CACHE_DIR"),
        folder(home / ".nv/ComputeCache", "CUDA_CACHE_PATH"),
        folder(cache / "pip", "PIP_CACHE_DIR"),
        folder(cache / "uv", "UV_CACHE_DIR"),
    ]
    around_the_script = cwd.resolve(), home.resolve(), temporary.resolve()
    return [
        path.resolve()
        for path in found
        if _is_only_a_cache(path)
        and not any(each.is_relative_to(path.resolve()) for each in around_the_script)
    ]


def _is_only_a_cache(folder: Path) -> bool:
    names = [entry.name for entry in folder.glob("*")]
    if any(map(_USERS_WORK.fullmatch, names)):
        return False
    return not names or bool(_NAMED_AS_A_CACHE.fullmatch(f"{folder.parent.name}/{folder.name}"))


def is_cache_folder(folder: Path, files: Collection[str]) -> bool:
    """Recognises a part of a cache that a script has put elsewhere, as with `cache_dir=`.

    The cache's top folder does not count, since the script may save its checkpoints there too.
    """
    if _PART_OF_A_CACHE.fullmatch(f"{folder.parent.name}/{folder.name}"):
        return True
    if folder.name == "blobs":
        return folder.with_name("CACHEDIR.TAG").exists()
    is_a_triton_kernel = any(name.startswith("__grp__") for name in files)
    # `save_to_disk` writes such files too, but with a state.json.
    has_rows = "dataset_info.json" in files and any(name.endswith(".arrow") for name in files)
    return is_a_triton_kernel or (has_rows and "state.json" not in files)


def is_cache_file(name: str) -> bool:
    return bool(_CACHE_FILE.fullmatch(name))


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid_{os.getuid()}"

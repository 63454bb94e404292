"""What an environment has: its packages, its GPUs and its working stacks."""

import dataclasses
import pkgutil
import platform
import re
from importlib import metadata
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy
import torch
from packaging.version import Version

from bench.worker.protocol import Runner


def survey(runners: dict[str, str]) -> dict[str, Any]:
    _check_transformers_accepts_torch()
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": metadata.version("transformers"),
        "numpy": numpy.__version__,
    }
    if gpus:
        versions["cuda"] = str(torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    names = {str(d.metadata["Name"]) for d in metadata.distributions() if d.metadata["Name"]}
    return {
        "versions": versions,
        "packages": {name.lower().replace("_", "-"): metadata.version(name) for name in names},
        # torch's own test for bf16 also accepts slow emulation on older cards.
        "gpus": [
            {"name": gpu.name, "memory_bytes": gpu.total_memory, "bf16": gpu.major >= 8}
            for gpu in gpus
        ],
        "stacks": {name: _stack(reference) for name, reference in runners.items()},
    }


def refusals(cases: list[tuple[str, dict[str, Any]]]) -> list[str | None]:
    return [pkgutil.resolve_name(runner).refusal(settings) for runner, settings in cases]


def _check_transformers_accepts_torch() -> None:
    """transformers switches off a torch that is too old for it, and then says it is missing.

    pip does not prevent that, since torch is only an extra of transformers. The limit is read
    from that extra, because importing transformers would add a second to every survey.
    """
    for requirement in metadata.requires("transformers") or []:
        oldest = re.match(r"torch\b[^;]*>=([\d.]+).*extra == .torch.$", requirement)
        if oldest and Version(torch.__version__) < Version(oldest[1]):
            raise ImportError(
                f"transformers {metadata.version('transformers')} needs torch {oldest[1]} or "
                f"later, and cannot load a model with torch {torch.__version__}. "
                "Install a newer torch or an older transformers there."
            )


def _stack(reference: str) -> dict[str, Any]:
    try:
        runner = pkgutil.resolve_name(reference)
        return {
            "description": (runner.__doc__ or "").strip().split("\n")[0],
            "versions": runner.versions(),
            "options": dataclasses.asdict(runner.Options()),
            "choices": {
                name: get_args(kind)
                for name, kind in get_type_hints(runner.Options).items()
                if get_origin(kind) is Literal
            },
            "variables": {
                option.name: option.metadata["variable"]
                for option in dataclasses.fields(runner.Options)
                if "variable" in option.metadata
            },
            "tunable": {
                option.name: (option.metadata["tune"], option.metadata.get("needs"))
                for option in dataclasses.fields(runner.Options)
                if "tune" in option.metadata
            },
            "sharded_parts": runner.sharded_parts,
            "may_refuse": runner.refusal.__func__ is not vars(Runner)["refusal"].__func__,
        }
    except Exception as error:  # one broken plugin must not hide the others
        return {"problem": str(error) or type(error).__name__}

"""`nn.DataParallel`, which copies the model for each pass and runs the copies in threads."""

from typing import Any

import torch

from bench.observer.patching import Original, around

_ORIGINAL = "_bench_original"


def original(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module of which this one is a replica, or else the module itself."""
    found: torch.nn.Module = vars(module).get(_ORIGINAL, module)
    return found


def follow_replicas() -> None:
    """Marks each replica, and runs them one after another, so that they are seen in one order."""

    def replicate(make: Original, module: Any) -> Any:
        replica = make(module)
        object.__setattr__(replica, _ORIGINAL, module)  # or it would become a submodule
        return replica

    def apply(_: Original, wrapper: Any, replicas: Any, inputs: Any, named: Any) -> list[Any]:
        calls = zip(replicas, inputs, named, wrapper.device_ids, strict=False)
        return [torch.nn.parallel.parallel_apply(*([each] for each in call))[0] for call in calls]

    around(torch.nn.Module, "_replicate_for_data_parallel", replicate)
    around(torch.nn.DataParallel, "parallel_apply", apply)

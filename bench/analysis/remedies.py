"""The changes that bench can make to an unedited script, and when its profile suggests each.

A remedy is one entry in REMEDIES. If it does more than change or skip a call that
observer/calls.py lists, it also needs a function in observer/overrides.py.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.analysis.costs import ArmCosts, Item, Topic
from bench.errors import BenchError
from bench.store.tuning import REMEDY_OFF, REMEDY_PREFIX, Suggestion
from bench.wire.observed import Override

_LEAST_GAIN = 0.03
_MOST_WORKERS = 16
_ON = "on"


@dataclass(frozen=True)
class Remedy:
    name: str
    most_gain: Callable[[ArmCosts], float]
    """The seconds of a step that it could save at most, or 0 if it does not apply."""
    override: Callable[[int], Override]
    """Takes the remedy's number, if it has one."""
    edit: str
    """What to write in the script. {value} stands for that number."""
    call: str = "backward"
    """The call at whose line the edit is made."""
    values: Callable[[ArmCosts], Sequence[int]] | None = None
    """The numbers to try, the most promising first."""
    in_trainer: str = ""
    """The same edit in the Hugging Face Trainer's arguments."""
    is_a_guess: bool = False
    """Whether a profile can only show that it might help. Those are tried last."""
    needs: str = ""
    """What --allow must name."""


def _given(arm: ArmCosts, call: str) -> Mapping[str, Any]:
    return found.arguments if (found := arm.setup.calls.get(call)) else {}


def _if(applies: object, seconds: float) -> float:
    return seconds if applies else 0.0


def _between_epochs(arm: ArmCosts) -> float:
    loader = _given(arm, "loader")
    restarts = loader.get("num_workers") and not loader.get("persistent_workers")
    restarts = restarts and not loader.get("may_change_at")
    return _if(restarts, arm.mean.of_kind("data") * loader.get("share_between_epochs", 0))


def _within_epochs(arm: ArmCosts) -> float:
    """Each worker would read the whole of a stream that does not split itself."""
    loader = _given(arm, "loader")
    can_split = loader and not (loader["is_a_stream"] and not loader["num_workers"])
    waiting = sum(seconds for item, seconds in arm.mean.seconds.items() if item.topic == "loader")
    share = loader.get("share_between_epochs", 0) if loader.get("num_workers") else 0
    return _if(can_split and _workers(arm), waiting * (1 - share))


def _may_persist(arm: ArmCosts) -> bool:
    """Workers that persist miss what a script changes in its data set between epochs. The proof
    can only see that if an epoch ends within its reach, and no line may do it later."""
    loader = _given(arm, "loader")
    return loader.get("epochs", 0) > 1 and not loader.get("may_change_at")


def _workers(arm: ArmCosts) -> list[int]:
    """Enough to make a batch in the time of a step, once everything else is quick."""
    now, waiting = _given(arm, "loader").get("num_workers", 0), arm.mean.of_kind("data")
    making = waiting if not now else now * sum(arm.mean.seconds.values())
    training = arm.mean.of_kind("operator") + arm.mean.of_kind("optimizer")
    enough = min(math.ceil(making / max(training, 1e-4)) + 1, _MOST_WORKERS, 4 * _cores(arm))
    return [count for count in dict.fromkeys([enough, enough // 2]) if count > now]


def _cores(arm: ArmCosts) -> int:
    record = arm.runs[0].record
    return max(1, record.hosts[0].usable_cores // (record.workers or 1))


def unneeded_reductions(arm: ArmCosts) -> int:
    """Counts the backward passes of a step, apart from its last, after which DDP reduces."""
    given = _given(arm, "backward")
    passes: int = given.get("passes", 0)
    return passes - 1 if 1 < passes <= given.get("reducing_passes", 0) else 0


def _early_reductions(arm: ArmCosts) -> float:
    count = unneeded_reductions(arm)
    return arm.mean.of_kind("communication") * count / (count + 1)


def _communication(arm: ArmCosts) -> float:
    return arm.mean.of_kind("communication") - _early_reductions(arm)


def _topic(arm: ArmCosts, topic: Topic) -> float:
    return arm.mean.seconds.get(Item("host", topic), 0.0)


def _on_the_line_of(call: str) -> Callable[[ArmCosts], float]:
    def seconds(arm: ArmCosts) -> float:
        if not (found := arm.setup.calls.get(call)):
            return 0.0
        return arm.mean.seconds.get(Item("host", code=found.site.code), 0.0)

    return seconds


def _model(arm: ArmCosts) -> float:
    return arm.mean.of_kind("operator") + _topic(arm, "launching")


def _threads(arm: ArmCosts) -> list[int]:
    now = arm.setup.threads
    return [] if arm.setup.has_gpu else [n for n in (_cores(arm), now // 2) if n and n != now]


def _is_fp32(arm: ArmCosts) -> bool:
    seen = arm.runs[0].record.observed
    return seen is not None and seen.compute_dtype == "float32"


REMEDIES = [
    Remedy(
        "persistent_workers",
        _between_epochs,
        lambda _: Override("loader", {"persistent_workers": True}),
        "give the DataLoader persistent_workers=True",
        call="loader",
        in_trainer="dataloader_persistent_workers=True",
    ),
    Remedy(
        "loader_workers",
        lambda arm: _if(not _may_persist(arm), _within_epochs(arm)),
        lambda count: Override("loader", {"num_workers": count}),
        "give the DataLoader num_workers={value}",
        call="loader",
        values=_workers,
        in_trainer="dataloader_num_workers={value}",
    ),
    Remedy(
        "persistent_loader_workers",
        lambda arm: _if(_may_persist(arm), _within_epochs(arm)),
        lambda count: Override("loader", {"num_workers": count, "persistent_workers": True}),
        "give the DataLoader num_workers={value} and persistent_workers=True",
        call="loader",
        values=_workers,
        in_trainer="dataloader_num_workers={value} and dataloader_persistent_workers=True",
    ),
    Remedy(
        "pin_memory",
        lambda arm: _if(
            arm.setup.has_gpu and _given(arm, "loader").get("pin_memory") is False,
            arm.mean.of_kind("data") + arm.mean.of_kind("host"),
        ),
        lambda _: Override("loader", {"pin_memory": True}),
        "give the DataLoader pin_memory=True",
        call="loader",
        in_trainer="dataloader_pin_memory=True",
        is_a_guess=True,
    ),
    Remedy(
        "no_sync",
        _early_reductions,
        lambda passes: Override("no_sync", {"passes": passes}),
        "of a step's {value} forward and backward passes, run all but the last under "
        "`with model.no_sync():`",
        values=lambda arm: [unneeded_reductions(arm) + 1],
    ),
    Remedy(
        "no_unused_search",
        lambda arm: _if(_given(arm, "ddp").get("find_unused_parameters"), _communication(arm)),
        lambda _: Override("ddp", {"find_unused_parameters": False}),
        "give DistributedDataParallel find_unused_parameters=False",
        call="ddp",
        in_trainer="ddp_find_unused_parameters=False",
        is_a_guess=True,
    ),
    Remedy(
        "bucket_view",
        lambda arm: _if(
            _given(arm, "ddp").get("gradient_as_bucket_view") is False, _communication(arm)
        ),
        lambda _: Override("ddp", {"gradient_as_bucket_view": True}),
        "give DistributedDataParallel gradient_as_bucket_view=True",
        call="ddp",
        is_a_guess=True,
    ),
    Remedy(
        "bucket_size",
        lambda arm: _if(
            _given(arm, "ddp") and sum(each.count for each in arm.collectives.values()) > 8,
            _communication(arm),
        ),
        lambda size: Override("ddp", {"bucket_cap_mb": size}),
        "give DistributedDataParallel bucket_cap_mb={value}",
        call="ddp",
        values=lambda arm: [25 if _given(arm, "ddp").get("bucket_cap_mb", 25) < 25 else 100],
        in_trainer="ddp_bucket_cap_mb={value}",
        is_a_guess=True,
    ),
    Remedy(
        "fused_optimizer",
        lambda arm: _if(
            _given(arm, "optimizer") and not _given(arm, "optimizer").get("fused"),
            arm.mean.of_kind("optimizer"),
        ),
        lambda _: Override("optimizer", {"fused": True, "foreach": None}),
        "give the optimizer fused=True, in place of any foreach=",
        call="optimizer",
        in_trainer='optim="adamw_torch_fused"',
    ),
    Remedy(
        "no_collect",
        lambda arm: _if("collect" in arm.setup.calls, _topic(arm, "garbage")),
        lambda _: Override("collect", skips=True),
        "delete the call of gc.collect()",
        call="collect",
    ),
    Remedy(
        "freeze_garbage",
        lambda arm: _if("collect" not in arm.setup.calls, _topic(arm, "garbage")),
        lambda _: Override("freeze_garbage"),
        "call gc.freeze() once, before the loop that has this line",
    ),
    Remedy(
        "no_empty_cache",
        _on_the_line_of("empty_cache"),
        lambda _: Override("empty_cache", skips=True),
        "delete the call of torch.cuda.empty_cache()",
        call="empty_cache",
    ),
    Remedy(
        "no_anomaly_detection",
        lambda arm: _if(_given(arm, "anomaly").get("mode"), _topic(arm, "stacks")),
        lambda _: Override("anomaly", {"mode": False}),
        "switch anomaly detection off",
        call="anomaly",
    ),
    Remedy(
        "threads",
        lambda arm: _if(_threads(arm), _model(arm)),
        lambda count: Override("set_threads", {"count": count}),
        "call torch.set_num_threads({value}) before the loop, in place of any other count",
        call="threads",
        values=_threads,
        is_a_guess=True,
    ),
    Remedy(
        "autocast",
        lambda arm: _if(_is_fp32(arm), _model(arm)),
        lambda _: Override("autocast_model"),
        "run the model's forward pass under `with torch.autocast(device_type, torch.bfloat16):`, "
        "and take .float() of its output",
        in_trainer="bf16=True",
        is_a_guess=True,
        needs="precision",
    ),
    Remedy(
        "tf32",
        lambda arm: _if(arm.setup.has_gpu and _is_fp32(arm), _model(arm)),
        lambda _: Override("allow_tf32"),
        'call torch.set_float32_matmul_precision("high") before the loop that has this line',
        in_trainer="tf32=True",
        is_a_guess=True,
        needs="precision",
    ),
    Remedy(
        "compile",
        lambda arm: _if("compile" not in arm.setup.calls, _model(arm)),
        lambda _: Override("compile_model"),
        "call model.compile() before the loop that has this line",
        in_trainer="torch_compile=True",
        is_a_guess=True,
    ),
]
BY_KEY = {REMEDY_PREFIX + remedy.name: remedy for remedy in REMEDIES}
"""As they are written on an arm."""


def suggestions(arm: ArmCosts, allowed: Collection[str] = ()) -> list[Suggestion]:
    """Gives the largest gain first, and the guesses last. A small gain counts against the step
    that the larger ones would leave."""
    gains = {
        key: each.most_gain(arm) for key, each in BY_KEY.items() if each.needs in ("", *allowed)
    }
    left, found = sum(arm.mean.seconds.values()), []
    for key in sorted(gains, key=lambda key: (BY_KEY[key].is_a_guess, -gains[key])):
        if is_worth_it(gains[key], left, arm):
            found.append(_suggestion(key, arm, gains[key]))
            left -= 0 if BY_KEY[key].is_a_guess else gains[key]
    return found


def is_worth_it(seconds: float, left: float, arm: ArmCosts) -> bool:
    """`left` is what the larger gains would leave of a step, at least the model's own time."""
    return seconds > _LEAST_GAIN * max(left, _model(arm), 0.0)


def _suggestion(key: str, arm: ArmCosts, most_seconds: float) -> Suggestion:
    remedy, calls = BY_KEY[key], arm.setup.calls
    call = calls.get(remedy.call) or calls.get("backward")
    edit, library = remedy.edit, (call and call.site.library) or ""
    if remedy.in_trainer and library.startswith(("transformers/", "accelerate/")):
        edit += f" (for the Hugging Face Trainer, {remedy.in_trainer})"
    values = list(map(str, remedy.values(arm))) if remedy.values else [_ON]
    return Suggestion(
        key=key,
        edits={value: edit.replace("{value}", value) for value in values},
        where=call.site.line if call else None,
        most_seconds=most_seconds,
        is_a_guess=remedy.is_a_guess,
    )


def override_of(key: str, value: str) -> Override | None:
    """Reads `remedy.NAME=VALUE`, as it is written on an arm."""
    remedy = BY_KEY[key]
    if value == REMEDY_OFF:
        return None
    if remedy.values and value.isdecimal() and 0 < len(value.lstrip("0")) < 6:
        return remedy.override(int(value))
    if not remedy.values and value == _ON:
        return remedy.override(0)
    wanted = "a whole number from 1" if remedy.values else _ON
    raise BenchError(f"{key} cannot be {value!r}. Give {wanted}, or {REMEDY_OFF}.")

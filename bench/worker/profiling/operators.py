"""Picks a script's operators, kernels and collectives from the events of torch's profiler."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from bench.wire.ledger import NAN_CHECK, Operator
from bench.worker.profiling.timeline import Collective, Kernel, Span, Timeline

_BACKWARD = "autograd::engine::evaluate_function: "
_COLLECTIVE = re.compile(r"(?:gloo|nccl|mpi|ucc|xccl):_?(\w+)")
_OPERATOR_SCOPE = 0
"""torch's RecordScope.FUNCTION. The others mark annotations, and repeat the backward functions."""
_NO_OPERATOR = re.compile(r"CheckpointFunction$|TorchDynamo|Pregraph|AOTDispatcher|\[|cuda|cu[A-Z]")
_ANOMALY_CHECKS = ("aten::isnan", "aten::_is_any_true")
_MOST_SHAPES = 3
_BYTES = {"double": 8, "long int": 8, "c10::Half": 2, "c10::BFloat16": 2, "unsigned char": 1}
_DTYPES = {"float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16"}


def timeline_of(events: Sequence[Any]) -> Timeline:
    """Takes the profiler's own events. Its documented ones take ten times as long to make."""
    on_host = [each for each in events if each.device_type().name == "CPU"]
    on_host.sort(key=lambda each: (each.start_ns(), -each.duration_ns()))
    collectives = [
        Collective(each.start_ns(), _end(each), found[1], _bytes(each))
        for each in on_host
        if (found := _COLLECTIVE.fullmatch(each.name()))
    ]
    kernels = _kernels(events, on_host) if len(on_host) < len(events) else []
    return Timeline(_outermost(on_host), [], kernels, collectives)


def _outermost(events: Sequence[Any]) -> list[Span]:
    """aten::linear counts, and not the aten::addmm within it."""
    spans: list[Span] = []
    enclosing: dict[int, list[Span]] = defaultdict(list)
    differentiated: dict[int, Operator] = {}
    """By sequence number, which a backward function shares with the last operator that had it."""
    for event in events:
        name, start, number = event.name(), event.start_ns(), event.sequence_nr()
        if event.scope() != _OPERATOR_SCOPE or event.is_async() or _NO_OPERATOR.match(name):
            continue
        around = enclosing[event.start_thread_id()]
        while around and around[-1].end <= start:
            around.pop()
        outer, span = around[-1].operator if around else None, None
        if name.startswith(_BACKWARD):
            forward = differentiated.get(number) or Operator(name.removeprefix(_BACKWARD))
            span = Span(start, _end(event), replace(forward, is_backward=True))
        elif not outer or (Operator(name).communicates and not outer.communicates):
            span = Span(start, _end(event), _operator(event))
        elif outer.is_backward and name in _ANOMALY_CHECKS and torch.is_anomaly_enabled():
            span = Span(start, _end(event), Operator(NAN_CHECK), is_a_call=False)
        elif outer.is_backward and number >= 0:  # only an operator with gradients has a number
            span = Span(start, _end(event), _operator(event), is_a_call=False)
        if span:
            spans.append(span)
            around.append(span)
        if number >= 0 and not around[-1].operator.is_backward:
            differentiated[number] = around[-1].operator
    return spans


def _operator(event: Any) -> Operator:
    name = event.name()
    if name.startswith(("Torch-Compiled Region", "CompiledFunction")):
        return Operator("compiled code")
    shapes = ["x".join(map(str, shape)) for shape in event.shapes() if shape][:_MOST_SHAPES]
    dtype = next((_DTYPES[each] for each in event.dtypes() if each in _DTYPES), "")
    return Operator(name, ", ".join(shapes), dtype)


def _kernels(events: Sequence[Any], on_host: Sequence[Any]) -> list[Kernel]:
    """A kernel is linked to the operator that launched it. Annotations appear on both sides."""
    operators = [each for each in on_host if not each.linked_correlation_id()]
    launches = {each.correlation_id(): each.start_ns() for each in operators}
    annotations = {each.name() for each in operators if each.scope() != _OPERATOR_SCOPE}
    return [
        Kernel(
            each.start_ns(),
            _end(each),
            launches.get(each.linked_correlation_id(), each.start_ns()),
            communicates=each.name().startswith("nccl"),
        )
        for each in events
        if each.device_type().name != "CPU" and each.name() not in annotations
    ]


def _bytes(event: Any) -> int:
    pairs = zip(event.shapes(), event.dtypes(), strict=False)
    return sum(math.prod(shape) * _BYTES.get(dtype, 4) for shape, dtype in pairs if dtype)


def _end(event: Any) -> int:
    return int(event.start_ns() + event.duration_ns())

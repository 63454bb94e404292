"""What the training loop asks of a runner (how ranks share work) and of a task's workload."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from bench.worker.place import Place
from bench.worker.tensors import OnDemand, dtype_names, sharded_like, whole

MakeOptimizer = Callable[[torch.nn.Module], torch.optim.Optimizer]


@dataclass(frozen=True)
class Batch:
    """A micro-batch. `inputs` go to the model and hold `input_ids` and `attention_mask`."""

    inputs: dict[str, torch.Tensor]
    targets: dict[str, torch.Tensor]
    scored_tokens: int | None = None
    """How many tokens need a language model's logits, if not all do."""

    @classmethod
    def from_numpy(cls, *tables: Mapping[str, NDArray[Any]]) -> Batch:
        inputs, targets = (
            {name: torch.from_numpy(array.astype(np.int64)) for name, array in table.items()}
            for table in tables
        )
        return cls(inputs, targets)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        return Batch(
            {name: change(tensor) for name, tensor in self.inputs.items()},
            {name: change(tensor) for name, tensor in self.targets.items()},
            self.scored_tokens,
        )


class Step(Protocol):
    """One optimizer step, as the harness hands it to a runner."""

    @property
    def number(self) -> int:
        """The step's number, counted from 1."""

    @property
    def batches(self) -> Sequence[Batch]:
        """This rank's micro-batches. Every rank has the same number of them."""

    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Run the forward pass and give the batch's share of the whole step's loss.

        The step's gradient is the *sum* of these losses' gradients over all batches and ranks.
        """

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscale and clip the reduced gradients, step the optimizer and clear them."""

    def clip(self, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        """Unscale and clip, as the first half of `update` does, and return the norm."""

    def apply(self, optimizer: torch.optim.Optimizer, gradient_norm: torch.Tensor) -> None:
        """Step the optimizer and clear the gradients, as the second half of `update` does."""

    def begin_update(self) -> None:
        """When the stack clips and steps by itself, call this before it does."""

    def record_update(self, gradient_norm: torch.Tensor, learning_rate: float) -> None:
        """Such a stack calls this after its step, with the norm from before clipping."""

    def loss_scale(self) -> float:
        """What `loss` multiplies by: 1 except in fp16. A stack that steps by itself undoes it."""

    def update_loss_scale(self, gradient_norm: torch.Tensor) -> None:
        """Such a stack calls this once a step, with an infinite norm if it skipped the step."""

    def record_reduction(self, value_bytes: int) -> None:
        """Call this as each reduction of all gradients ends, with the size of a value as sent."""


def tunable(default: Any, *others: Any, needs: str | None = None, **metadata: str) -> Any:
    """Declares an option with the values that `bench tune` tries. One that rounds numbers more
    coarsely `needs` "precision" or "compression", and is only tried where the user allows that."""
    return field(default=default, metadata={"tune": [default, *others], "needs": needs, **metadata})


@dataclass(frozen=True)
class NoOptions:
    pass


class Runner(ABC):
    """Drives one stack inside a rank. Importing its module raises ImportError, with the fix as
    its message, where the stack is not installed."""

    Options: ClassVar[type] = NoOptions
    """A dataclass whose fields, each with a default, are the arm's own keys.

    A `Literal` lists a key's choices, and a number may not be negative. Stacks that share a key
    mean the same by it. A field's `variable` metadata names the environment variable that it sets.
    `tunable` makes a field whose values `bench tune` tries.
    """

    resumable: ClassVar[bool] = False
    """Set this if `weights` and `optimizer_state` are all that the runner carries between steps,
    and its first step may have any number. Otherwise it saves nothing and restarts from step 1."""

    shards_state: ClassVar[bool] = False
    """Set this if the ranks share out the state, and call torch.distributed all through a step.
    bench then counts those calls, and has no rank hold more than a few whole tensors at a time."""

    sharded_parts: ClassVar[Mapping[str, Mapping[str, Sequence[Any]]]] = {}
    """Which of "weights", "gradients" and "optimizer" no rank holds whole, for `micro_batch=auto`.
    Each comes with the values that options must have for that, as in {"stage": [2, 3]}."""

    model: torch.nn.Module
    """Set by `prepare`. Every rank calls it equally often in evaluation, so it may be sharded."""

    optimizer: torch.optim.Optimizer
    """Set by `prepare`. The harness sets its learning rate before each step."""

    job: Mapping[str, Any]
    """Every job key, resolved. Set before `prepare`."""

    def __init__(self, place: Place, options: Any) -> None:
        self.place = place
        self.options = options

    @classmethod
    def versions(cls) -> dict[str, str]:
        """The stack's version and build, recorded with each run."""
        return {}

    @classmethod
    def refusal(cls, settings: Mapping[str, Any]) -> str | None:
        """Says, before launch, why the stack cannot run with these keys and options, if so."""
        return None

    @property
    def shards_weights(self) -> bool:
        """If so, `prepare` gets weights that are still mapped from their files, on the host."""
        return False

    @abstractmethod
    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        """Join the other ranks, and wrap the model and its optimizer."""

    def step(self, step: Step) -> None:
        """Perform one optimizer step, cancelling whatever scaling the stack applies."""
        raise NotImplementedError("a runner defines `step`, or `train` if it has its own loop")

    def train(self, steps: Iterable[Step]) -> None:
        """A stack with its own loop overrides this. Asking for a step ends the one before."""
        for step in steps:
            self.step(step)

    def weights(self) -> Mapping[str, torch.Tensor]:
        """The whole parameters by their original names. All ranks call this together."""
        parameters = dict(self.model.named_parameters())
        weights = OnDemand(parameters, lambda name: whole(parameters[name]))
        return weights if self.shards_state else dict(weights)

    def optimizer_state(self) -> Iterator[tuple[str, str, Any]]:
        """Yield each parameter's name with each key and whole value of its state, to be saved.

        All ranks call this together. NotImplementedError means that there can be no checkpoint.
        """
        for name, parameter in self._optimized():
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                yield name, key, whole(value)

    def load_optimizer_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Load what `optimizer_state` yielded, by name and key. The weights are loaded already."""
        own = {
            number: {key: sharded_like(parameter, value) for key, value in state[name].items()}
            for number, (name, parameter) in enumerate(self._optimized())
            if name in state
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": own})

    def after_evaluation(self) -> None:  # noqa: B027 (optional)
        """Undo what forward passes without a backward pass have left behind."""

    def conduct(self) -> dict[str, str]:
        """Report what the stack chose by itself, such as data types. Parity compares it."""
        states = _values(getattr(self.optimizer, "state", None))
        moments = (v for state in states for v in _values(state) if getattr(v, "ndim", 0))
        found = {
            "weights_dtype": dtype_names(self.model.parameters()),
            "optimizer_state_dtype": dtype_names(moments),
        }
        return {key: value for key, value in found.items() if value}

    @abstractmethod
    def close(self) -> None:
        """Leave the group."""

    def _optimized(self) -> list[tuple[str, torch.Tensor]]:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        held = {id(parameter) for parameter in parameters}
        trained = {id(each) for each in self.model.parameters() if each.requires_grad}
        if not hasattr(self.optimizer, "state") or not trained <= held <= names.keys():
            raise NotImplementedError(
                "the runner's optimizer does not hold the model's own parameters, or not all of "
                "them, and the runner defines no optimizer_state"
            )
        return [(names[id(parameter)], parameter) for parameter in parameters]


def _values(state: object) -> Iterable[Any]:
    """An optimizer may keep anything in its state."""
    return state.values() if isinstance(state, Mapping) else ()


class Workload(Protocol):
    """A task's prepared data inside a rank. Samples are addressed by index."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None: ...

    def __len__(self) -> int: ...

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]: ...

    def weight(self, indices: NDArray[np.int64]) -> float:
        """Return the number by which the summed loss of these samples is divided."""

    def collate(self, indices: NDArray[np.int64], width: int) -> Batch: ...

    def loss(self, outputs: Any, batch: Batch) -> torch.Tensor:
        """Return the loss summed over the batch. It must not depend on the padding."""

    def predict(self, outputs: Any, batch: Batch, indices: NDArray[np.int64]) -> NDArray[Any]:
        """Return one row per sample, for the task to score."""

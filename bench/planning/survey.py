"""Asks an arm's interpreter which packages, GPUs and working stacks it has."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from bench.errors import BenchError
from bench.launch.environment import Environment
from bench.store.schema import Gpu


class Stack(BaseModel, frozen=True):
    problem: str | None = None
    description: str = ""
    versions: dict[str, str] = {}
    options: dict[str, Any] = {}
    choices: dict[str, list[Any]] = {}
    variables: dict[str, str] = {}
    tunable: dict[str, tuple[list[Any], str | None]] = {}
    """For each option that `bench tune` may change, its values and the --allow that it needs."""
    may_refuse: bool = False
    sharded_parts: dict[str, dict[str, list[Any]]] = {}

    def sharded_with(self, options: Mapping[str, Any]) -> frozenset[str]:
        """Returns the parts of the training state that the ranks share out under these options."""
        return frozenset(
            part
            for part, needs in self.sharded_parts.items()
            if all(options.get(name) in values for name, values in needs.items())
        )


class Survey(BaseModel, frozen=True):
    versions: dict[str, str]
    packages: dict[str, str]
    gpus: list[Gpu]
    stacks: dict[str, Stack]

    @classmethod
    def of(cls, environment: Environment, runners: Mapping[str, str]) -> "Survey":
        try:
            answer = environment.ask("bench.worker.survey:survey", [runners], runners.values())
        except BenchError as error:
            raise BenchError(
                f"{environment.python} cannot run a rank: {error}\n"
                "It needs Python 3.10 or later with torch, transformers and numpy."
            ) from None
        return cls.model_validate(answer)

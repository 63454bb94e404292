"""Defines a job's keys, with their types and ranges. docs/jobs.md says what each one means."""

import math
import re
import tomllib
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from bench import units
from bench.errors import BenchError


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _word_for_none(word: str) -> BeforeValidator:
    """Accept `word` for None, since TOML has no null."""
    return BeforeValidator(lambda value: None if value == word else value)


def _regular_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"Its pattern is no regular expression: {error}") from None
    return text


def _inline_toml(value: object) -> object:
    """Parse a list of tables from the command line, where it is written as in a job file."""
    try:
        return tomllib.loads(f"value = {value}")["value"] if isinstance(value, str) else value
    except (tomllib.TOMLDecodeError, RecursionError):
        raise ValueError('Write it like [{pattern="embeddings", learning_rate=1e-5}]') from None


def _joined(names: object) -> object:
    """Write a list of names, or names with commas between them, in one way."""
    names = names.split(",") if isinstance(names, str) else names
    return ",".join(sorted({str(n).strip() for n in names})) if isinstance(names, list) else names


def _steps_or_duration(value: object) -> int | str:
    text = str(value).removesuffix(".0")
    if text.isdecimal():
        return int(text)
    try:
        units.parse_duration(text)
    except BenchError:
        raise ValueError("Give a number of steps, a duration such as 15m, or 0") from None
    return text


Count = Annotated[int, BeforeValidator(_no_boolean), Field(ge=0, lt=2**63)]
Positive = Annotated[Count, Field(gt=0)]
Number = Annotated[float, BeforeValidator(_no_boolean)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]


class Keys(BaseModel):
    """A group of job keys. Each group picks its own keys out of the job's flat table."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: f.default for name, f in cls.model_fields.items() if not f.is_required()}

    def values(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)


class ParameterGroup(Keys, extra="forbid"):
    pattern: Annotated[Name, AfterValidator(_regular_expression)]
    learning_rate: Annotated[Number, Field(ge=0)] | None = None
    weight_decay: Annotated[Number, Field(ge=0)] | None = None


class Recipe(Keys):
    """The keys that decide what is computed. Runs with different recipes did different work.

    In this and the other groups, a key's default is its meaning in a stored job that lacks it.
    """

    task: Name
    model: Name
    train_data: Name = Field(alias="data.train")
    eval_data: Name = Field(alias="data.eval")
    max_train_examples: Annotated[Positive | None, _word_for_none("all")]
    max_eval_examples: Annotated[Count | None, _word_for_none("all")]
    max_length: Positive
    global_batch: Positive
    epochs: Annotated[Number, Field(gt=0, le=1e6)]
    max_steps: Annotated[Count | None, _word_for_none("all")]
    seed: Count
    dropout: Fraction
    learning_rate: Annotated[Number, Field(gt=0)]
    adam_beta1: Fraction
    adam_beta2: Fraction
    adam_epsilon: Annotated[Number, Field(gt=0)]
    weight_decay: Annotated[Number, Field(ge=0)]
    warmup_ratio: Annotated[Number, Field(ge=0, le=1)]
    max_grad_norm: Annotated[Number, Field(gt=0)] | Literal["none"]
    optimizer: Literal["adamw", "adafactor"] = "adamw"
    schedule: Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"] = (
        "linear"
    )
    warmup_steps: Count | Literal["ratio"] = "ratio"
    schedule_cycles: Positive = 1
    schedule_power: Annotated[Number, Field(gt=0)] = 1.0
    parameter_groups: Annotated[list[ParameterGroup], BeforeValidator(_inline_toml)] = []
    pretrained: bool = True
    lora_rank: Annotated[Count, Field(le=4096)] = 0
    lora_alpha: Annotated[Number, Field(gt=0)] = 16.0
    lora_targets: Annotated[Name, BeforeValidator(_joined)] = "all-linear"

    def values(self) -> dict[str, Any]:
        """Cache keys and checkpoints hold a digest of these values. Later keys are left out where
        they change nothing, so that the digests made before they existed stay valid."""
        unused = set() if self.lora_rank else {"lora_rank", "lora_alpha", "lora_targets"}
        unused |= {"pretrained"} if self.pretrained else set()
        return self.model_dump(by_alias=True, exclude=unused)


class Execution(Keys):
    """The keys that decide how the recipe is computed. None means `auto`, not yet resolved."""

    precision: Annotated[Literal["fp32", "bf16", "fp16"] | None, _word_for_none("auto")]
    padding: Literal["max_length", "longest", "packed"]
    micro_batch: Annotated[Positive | None, _word_for_none("auto")]
    threads: Annotated[Positive | None, _word_for_none("auto")]
    scheduling: Annotated[Literal["batch", "normal"] | None, _word_for_none("auto")]
    sort_by_length: bool
    prefetch: bool
    fused_optimizer: bool
    attention: Literal["default", "eager", "sdpa"]
    compile: bool
    gradient_checkpointing: bool
    tf32: bool
    added_delay: Annotated[Number, Field(ge=0, le=10)]


class Monitoring(Keys):
    """The keys for evaluations and checkpoints, which happen between steps and are not timed."""

    checkpoint_every: Annotated[int | str, BeforeValidator(_steps_or_duration)] = 0
    eval_every: Count | Literal["epoch"] = 0
    target_metric: Name = "auto"
    target_score: Number | Literal["none"] = "none"
    stop_at_target: bool = False
    patience: Count = 0
    keep_best: bool = False


class Measurement(Keys):
    """The keys that decide how an experiment is timed. They apply to all of its arms."""

    untimed_steps: Count
    repeat: Positive
    cpu_mode: Literal["sequential", "lockstep"]
    hang_seconds: Annotated[Number, Field(ge=1, le=1e6)] = 900.0


GROUPS: tuple[type[Keys], ...] = (Recipe, Execution, Monitoring, Measurement)


@dataclass(frozen=True)
class Job:
    name: str
    recipe: Recipe
    task_settings: Keys
    """The task's own part of the recipe."""
    execution: Execution
    monitoring: Monitoring
    measurement: Measurement

    def values(self) -> dict[str, Any]:
        """Return every key of the job, including those at their default."""
        groups = self.recipe, self.task_settings, self.execution, self.monitoring, self.measurement
        return {k: v for group in groups for k, v in group.model_dump(by_alias=True).items()}

    def changed(self, group: str, **values: Any) -> "Job":
        """Return the job with other values in one of its groups of keys, without checking them."""
        return replace(self, **{group: getattr(self, group).model_copy(update=values)})

    def values_for_runners(self) -> dict[str, Any]:
        """Return `values`, with an infinite `max_grad_norm` for "none", so that it is a number."""
        unlimited = {"max_grad_norm": math.inf} if self.recipe.max_grad_norm == "none" else {}
        return self.values() | unlimited

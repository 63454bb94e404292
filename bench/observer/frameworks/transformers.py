"""The Trainer, the schedules and the tokenizers of Hugging Face."""

import sys
from typing import Any

from bench.observer.patching import instances

_TOKENIZERS = {
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "tokenizers": "Tokenizer",
}


def job_steps() -> int | None:
    module = sys.modules.get("transformers.trainer_callback")
    states = instances(module.TrainerState) if module else []
    return next((int(state.max_steps) for state in states if state.max_steps > 0), None)


def schedule_length(scheduler: Any) -> int | None:
    """Returns after how many of its own steps a scheduler ends, if transformers made it."""
    functions = getattr(scheduler, "lr_lambdas", ())
    lengths = (getattr(each, "keywords", {}).get("num_training_steps") for each in functions)
    return next(filter(None, lengths), None)


def tokenizer() -> Any:
    for name, kind in _TOKENIZERS.items():
        if name in sys.modules and (found := instances(getattr(sys.modules[name], kind))):
            return found[0]
    return None

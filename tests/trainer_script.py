"""A plain Trainer script on a tiny model: `python trainer_script.py FOLDER WAY...`.

Each way trains into FOLDER/WAY, at 8 samples a step and 40 steps in all. With several ways, each
one's console output goes to FOLDER/WAY.log.
"""

import contextlib
import sys
import time
from pathlib import Path

import torch
import transformers

LOGGING = {
    "tokens": {"include_num_input_tokens_seen": True},
    "first-step": {"logging_first_step": True},
    "by-epoch": {"logging_strategy": "epoch"},
    "no-losses": {"logging_strategy": "no"},
    "by-share": {"logging_steps": 0.3},
    "evaluated-first": {"eval_on_start": True},
    "no-bar-verbose": {"disable_tqdm": True},
    "tensorboard": {"report_to": ["tensorboard"]},
}


class Slow(transformers.TrainerCallback):
    """So that rates, rounded as the Trainer prints them, still tell 20 steps from 40."""

    def on_step_end(self, *_, **__):
        time.sleep(0.02)


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 20


def train(folder, way):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    rows = [{"input_ids": torch.randint(9, (6,)), "labels": n % 2} for n in range(160)]
    arguments = transformers.TrainingArguments(
        str(folder / way),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        save_steps=10,
        eval_strategy="epoch",
        log_level="info" if way.endswith("verbose") else "warning",
        use_cpu=True,
        **{"report_to": [], "logging_steps": 5} | LOGGING.get(way, {}),
    )
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:24],
        compute_metrics=lambda _: {"accuracy": 0.625},
        callbacks=[Slow(), *([Stop()] if way == "stopped" else [])],
    )
    checkpoint = str(folder / "whole/checkpoint-30") if way.startswith("resumed") else None
    metrics = trainer.train(checkpoint).metrics
    trainer.log_metrics("train", metrics)
    trainer.save_metrics("train", metrics)
    trainer.save_state()


if __name__ == "__main__":
    folder, *ways = Path(sys.argv[1]), *sys.argv[2:]
    for way in ways:
        with contextlib.ExitStack() as stack:
            if len(ways) > 1:
                log = stack.enter_context((folder / f"{way}.log").open("w"))
                stack.enter_context(contextlib.redirect_stdout(log))
                stack.enter_context(contextlib.redirect_stderr(log))
                transformers.logging.disable_default_handler()
                handler = transformers.logging.logging.StreamHandler(log)
                transformers.logging.add_handler(handler)
                stack.callback(transformers.logging.get_logger().removeHandler, handler)
            train(folder, way)

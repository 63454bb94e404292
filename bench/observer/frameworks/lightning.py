"""Lightning's Trainer."""

import sys
from contextlib import suppress

from bench.observer.patching import instances


def job_steps() -> int | None:
    for package in {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        for trainer in instances(sys.modules[package].Trainer):
            with suppress(OverflowError):  # it is infinite if only time limits the training
                if trainer.training and (steps := int(trainer.estimated_stepping_batches)) > 0:
                    return steps
    return None

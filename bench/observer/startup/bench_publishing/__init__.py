"""Keeps what a launch would publish on this machine, and lets its downloads through.

Every Python of a launch loads this before the script's first line, from a folder on PYTHONPATH.
So it needs only the standard library, and its name is one that no user's module has.
"""

from . import clearml, comet, hub, mlflow, neptune, wandb, web
from .hooks import AFTER_IMPORT

__all__ = ["AFTER_IMPORT", "clearml", "comet", "hub", "mlflow", "neptune", "wandb", "web"]

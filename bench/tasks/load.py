"""Finds and loads the task that a job names."""

from bench import plugins
from bench.errors import BenchError
from bench.tasks import own
from bench.tasks.protocol import Task


def load_task(name: str) -> Task:
    """Load a task that is named by its entry point or as `file.py:Class`."""
    if name.endswith(".py"):
        raise BenchError(f"task={name} names no class. Write it as {name}:ClassName.")
    reference = name if own.task_file(name) else plugins.reference("task", name)
    try:
        kind = own.load_class(reference)
    except Exception as error:
        raise BenchError(
            f"The task {name} cannot be loaded: {type(error).__name__}: {error}. Correct it."
        ) from None
    if isinstance(kind, type) and issubclass(kind, own.TextTask):
        from bench.tasks.text.task import TextTaskAdapter  # slow to import: it needs tokenizers

        return TextTaskAdapter(kind, reference)
    if not hasattr(kind, "workload"):
        raise BenchError(f"The task {name} must be a subclass of bench.tasks.own.TextTask.")
    task: Task = kind()
    return task

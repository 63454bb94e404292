"""Runs `--setup` for a copy of a commit, without letting it change the user's environment."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench import redaction
from bench.errors import BenchError
from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program
from bench.launch.protection import Protection
from bench.launch.scratch import require_room


class Unbuildable(BenchError):
    """The script cannot even be started at this commit."""


@contextmanager
def built(
    setup: str | None, root: Path, env: Mapping[str, str], protection: Protection, log: Path
) -> Iterator[dict[Path, Path]]:
    """What the command writes outside `root`, as `pip install` does, goes to a layer that only the
    scripts below `root` see. Yields where each such file really lies, by the path that they see."""
    if not setup:
        yield {}
        return
    redaction.remember(setup, env)
    shell, layer, confinement = Program(["sh", "-c", setup], root, env), None, None
    with ExitStack() as cleanup:
        if protection.method:
            layer, confinement = protection.cover(shell, {root: root})
            cleanup.enter_context(protection.building(root, layer))
        tree = ProcessTree(shell, log, confinement=confinement)
        try:
            while (code := tree.wait(1)) is None:
                pass
        finally:
            tree.kill()
        if code:
            require_room(layer.path.parent if layer else root)
            raise Unbuildable(
                tree.problem or f"--setup ended with exit code {code}. Its output is in {log}."
            )
        changes = layer.changes() if layer else ()
        yield {change.path: change.place for change in changes if change.place}

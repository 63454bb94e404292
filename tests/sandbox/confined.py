"""Launches a command as bench launches a script, twice over, and prints what came of it as JSON."""

import json
import sys
from pathlib import Path

from bench.launch import process
from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program
from bench.launch.protection import Protection
from bench.launch.scratch import ScratchFolder
from bench.observer import startup


def launch(protection, program):
    with ScratchFolder() as scratch:
        layer, confinement = protection.cover(program, {scratch: scratch})
        observer = {"PYTHONPATH": startup.__path__[0], "BENCH_OBSERVER": str(scratch)}
        tree = ProcessTree(program, scratch / "log", observer, confinement)
        code = tree.wait(120)
        tree.kill()
        places = protection.lift(layer, program.folder)
        process.last_lines(scratch / "log")
        return {"code": code, "output": (scratch / "log").read_text(), "places": places}


def main(writable, *words):
    protection = Protection(list(map(Path, json.loads(writable))))
    protection.choose([Path.cwd()])
    launches = [launch(protection, Program(list(words), Path.cwd(), {})) for _ in range(2)]
    print(json.dumps({"method": protection.method, "launches": launches}))


if __name__ == "__main__":
    main(*sys.argv[1:])

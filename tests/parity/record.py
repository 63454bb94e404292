"""Launches the test scripts for real, and records their evidence for test_recorded.py.

python -m tests.parity.record [TEMPLATE | cases | sharded | smollm | VARIANT | CASE] ...

Run it after a change to what the observer notes. Everything together takes about half an hour.
"""

import json
import lzma
import os
import shlex
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

from pydantic import TypeAdapter

from bench.analysis.parity import evidence
from bench.experiment.check import check
from bench.parity.evidence import Evidence
from bench.planning.request import CheckOptions
from bench.store.schema import Probe
from tests.commands import ROOT
from tests.scripts.variants import FLAWS, HONEST, SECOND_CHANGES, SHARDINGS, sharded, written

FOLDER = Path(__file__).parent / "recorded"
CASES = Path(os.environ.get("BENCH_TEST_DATA", ROOT.parent / "shared/data")).parent / "cases"
SMOLLM = ["old", "eager", "fp32", "scale", "rope", "gelu", "epsilon"]
_PROBES = TypeAdapter(list[Probe], config={"ser_json_inf_nan": "constants"})
_LEFT_OUT = {"probes", "timed", "summary", "processors", "initial_weights"}


def load(group):
    return {
        label: Evidence(**arm | {"probes": _PROBES.validate_python(arm["probes"])})
        for label, arm in _stored(FOLDER / f"{group}.json.xz").items()
    }


def _stored(file):
    return {arm["label"]: arm for arm in json.loads(lzma.decompress(file.read_bytes()))}


def record(group, commands, steps, folder=FOLDER):
    """`commands` are by label, and the first is the baseline."""
    stacks = [f'script:run="{command}",label={label}' for label, command in commands.items()]
    found = check(CheckOptions(stacks=stacks, overrides=[f"max_steps={steps}"], budget="1h"))
    file = folder / f"{group}.json.xz"
    arms = _stored(file) if file.exists() else {}
    runs = [found[0].examples[0], *(each.examples[1] for each in found)]
    for run in (run for run in runs if not run.error):
        own = evidence(run)
        own.seen.python = None  # a path of the machine that recorded it
        kept = {f.name: getattr(own, f.name) for f in fields(own) if f.name not in _LEFT_OUT}
        probes = json.loads(_PROBES.dump_json(list(own.probes)))
        arms[own.label] = kept | {"completed": True, "probes": probes}
    file.write_bytes(lzma.compress(json.dumps([*arms.values()]).encode()))
    assert not any(run.error for run in runs), [run.error for run in runs if run.error]


def pair_in(folder, ranks=(1, 1)):
    commands = {}
    for name, count in zip("ab", ranks, strict=True):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        words = [sys.executable, *(launcher if count > 1 else ()), str(folder / f"{name}.py")]
        commands[name] = shlex.join(words)
    return commands


def main(wanted):
    for template in FLAWS:
        changes = FLAWS[template] | HONEST[template] | SECOND_CHANGES.get(template, {})
        names = [name for name in changes if not wanted or {template, name} & set(wanted)]
        with tempfile.TemporaryDirectory() as folder:
            commands = {
                name: written(Path(folder), template, name, changes.get(name, ()))
                for name in ("old", *names)
            }
            if names:
                record(template, commands, steps=36 if template in ("text", "vision") else 64)
    for name, case in json.loads((FOLDER / "expected.json").read_text()).items():
        if not wanted or {name, "cases"} & set(wanted):
            record(name, pair_in(CASES / name, case.get("ranks", (1, 1))), steps=80)
    if not wanted or "sharded" in wanted:
        flawed = [f"{way}-unreduced" for way in SHARDINGS]
        record("sharded", {way: sharded(way) for way in ("single", *SHARDINGS, *flawed)}, steps=12)
    if not wanted or "smollm" in wanted:
        script = [sys.executable, str(Path(__file__).with_name("smollm.py"))]
        record("smollm", {name: shlex.join([*script, name]) for name in SMOLLM}, steps=5)


if __name__ == "__main__":
    main(sys.argv[1:])

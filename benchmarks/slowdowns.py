"""How often bench names the true reason for a slowdown, and how well it mends one.

python benchmarks/slowdowns.py causes [NAME...]
python benchmarks/slowdowns.py twins --experiments 20
python benchmarks/slowdowns.py remedies
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import click

import bench

_SCRIPT = Path(__file__).with_name("planted_script.py")
_DATA = Path(os.environ.get("BENCH_TEST_DATA", _SCRIPT.parents[2] / "shared/data"))
_CASES_FOLDER = _DATA.parent / "cases"
_THREE_FAULTS = _SCRIPT.parents[1] / "examples/scripts/three_faults.py"
_LEAST_SHARE, _MOST_UNEXPLAINED = 0.7, 0.15


class Case(NamedTuple):
    kind: str
    mentions: str
    both: str = ""
    """The arguments that both arms get. The slow one also gets the case's name."""
    ranks: int = 1
    steps: int = 70


CASES = {
    "slow_gc": Case("host", r"gc\.collect.*b\.py:13", steps=30),
    "slow_no_sync": Case("communication", "no_sync", ranks=2),
    "slow_storage": Case("data", "cannot keep up"),
    "slow_workers": Case("data", "start again"),
    "slow-rows": Case("data", r"no workers.*time\.sleep"),
    "always-syncs": Case("communication", "no_sync", "accumulates", ranks=2),
    "late-rank": Case("communication", r"rank 1.*time\.sleep", ranks=2),
    "recompiles": Case("recompilation", "phase", "compiled"),
    "collects": Case("host", r"gc\.collect.*One step in 10"),
    "reads": Case("host", r"value\.item"),
    "snapshots": Case("host", "deepcopy.*One step in 80", steps=170),
    "grows": Case("host", r"json\.dumps.*grows", steps=150),
    "busy-thread": Case("host", "another thread", steps=20),
    "anomaly": Case("host", "anomaly"),
    "no-onednn": Case("operator", "conv1d.*filter.*oneDNN"),
    "checkpointing": Case("extra_work", "recomputing"),
    "padding": Case("extra_work", "16x72.*padding"),
    "unfused": Case("optimizer", "fused=False", "many-words"),
}


@click.group(help=__doc__)
def main() -> None:
    pass


def _arm(label: str, script: Path, arguments: str, ranks: int) -> str:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    words = [sys.executable, *(launcher if ranks > 1 else ()), script.name, *arguments.split()]
    return f'script:run="{shlex.join(words)}",cwd="{script.parent}",label={label}'


def _compared(arms: list[str], steps: int, out: Path) -> Any:
    folder = bench.run(arms, settings={"max_steps": steps}, repeat=3, out=out)
    return bench.compare(folder, baseline="a", allow=["unknown"])["comparisons"][0]


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--out", type=click.Path(path_type=Path), help="Keep the results in this folder.")
def causes(names: tuple[str, ...], out: Path | None) -> None:
    """Runs each planted slowdown against its sound twin."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or CASES:
            case, folder = CASES[name], _CASES_FOLDER / name
            scripts = [(_SCRIPT, case.both), (_SCRIPT, f"{case.both} {name}")]
            if folder.is_dir():
                scripts = [(folder / "a.py", ""), (folder / "b.py", "")]
            arms = [_arm(x, *each, case.ranks) for x, each in zip("ab", scripts, strict=True)]
            found = _compared(arms, case.steps, (out or Path(scratch)) / name)
            click.echo(f"{name}: {_judged(case, found)}")


def _judged(case: Case, found: Any) -> str:
    if not found["slowdowns"]:
        return f"MISSED. No gap at a speed ratio of {found['speed_ratio']}, {found['verdict']}."
    first, gap = found["slowdowns"][0], found["step_gap"]["seconds"]
    share = first["seconds"] / gap
    rest = next(x["seconds"] for x in found["slowdowns"] if x["kind"] == "unexplained") / gap
    is_right = first["kind"] == case.kind and re.search(case.mentions, first["text"])
    is_enough = share >= _LEAST_SHARE and abs(rest) <= _MOST_UNEXPLAINED
    return (
        f"{'right' if is_right and is_enough else 'MISSED'}. Speed {found['speed_ratio']:.2f}, "
        f"{first['kind']} {share:.0%}, unexplained {rest:.0%}. {first['text']}"
    )


@main.command()
@click.option("--experiments", default=20, show_default=True)
@click.option("--ranks", default=1, show_default=True)
def twins(experiments: int, ranks: int) -> None:
    """Runs a script against itself."""
    named = 0
    for number in range(experiments):
        with tempfile.TemporaryDirectory() as scratch:
            arms = [_arm(label, _SCRIPT, "", ranks) for label in "ab"]
            found = _compared(arms, 50, Path(scratch))
        named += bool(found["slowdowns"])
        kinds = [each["kind"] for each in found["slowdowns"]]
        click.echo(f"twins {number + 1}: speed {found['speed_ratio']:.3f}, named {kinds}")
    click.echo(f"Something was named in {named} of {experiments} experiments.")


def _mended(file: Path, loader_workers: int) -> Path:
    """Writes three_faults.py with its three faults removed."""
    no_sync = "model.require_backward_grad_sync = number % ACCUMULATION == 0"
    edits = {
        "        gc.collect()\n": "",
        "DataLoader(rows, 8,": f"DataLoader(rows, 8, num_workers={loader_workers},",
        "    loss = ": f"    {no_sync}\n    loss = ",
    }
    text = _THREE_FAULTS.read_text()
    for old, new in edits.items():
        text = text.replace(old, new)
    file.write_text(text)
    return file


def _tuned(script: Path, budget: str, out: Path) -> Any:
    command = [sys.executable, "-m", "bench", "tune", "--stack", _arm("start", script, "", 2)]
    command += ["--budget", budget, "--out", str(out), "--json"]
    (found,) = json.loads(subprocess.check_output(command))["stacks"]
    click.echo(f"{script.name}: {found['speed_ratio']} ({found['low']} to {found['high']})")
    for edit in found["edits"]:
        click.echo(f"  {edit['where']}: {edit['text']}")
    return found


@main.command()
@click.option("--budget", default="5m", show_default=True)
def remedies(budget: str) -> None:
    """Tunes three_faults.py, and holds the result against its edits and a mended script."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tuned = _tuned(_THREE_FAULTS, budget, folder / "tuned")
        advised = re.findall(r"num_workers=(\d+)", str(tuned["edits"]))
        mended = _mended(folder / "mended.py", loader_workers=4)
        edited = _mended(folder / "edited.py", loader_workers=int(advised[0]))
        arms = [_arm("mended", mended, "", 2), tuned["arm"], _arm("edited", edited, "", 2)]
        results = bench.run(arms, settings={"max_steps": 200}, repeat=3, out=folder, profile=False)
        for each in bench.compare(results, baseline="mended")["comparisons"]:
            click.echo(
                f"{each['candidate']} over mended: {each['speed_ratio']:.2f} "
                f"({each['low']:.2f} to {each['high']:.2f}), {each['parity']}"
            )
        _tuned(mended, budget, folder / "again")


if __name__ == "__main__":
    main()

"""Time and peak memory of bench's commands on large inputs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from side_by_side import DEV, DISTILROBERTA

from bench import units
from bench.cache import cache_dir
from bench.jobs.load import read_job
from bench.planning import models
from bench.store.replay import pack
from bench.tasks.load import load_task

BENCH = [sys.executable, "-m", "bench"]
PREPARE = """
import sys
from bench.jobs.load import read_job
from bench.planning import assets
from bench.tasks.load import load_task
settings = {"model": sys.argv[1], "data.train": sys.argv[2], "max_eval_examples": 0}
job = read_job("squad2-roberta-large").updated(settings, "").checked()
load_task("squad").check(job)
print(f"{assets.prepare(job).train.samples:,} windows", end=", ")
"""


def measure(what: str, command: list[str], env: dict[str, str] | None = None) -> None:
    began = time.monotonic()
    child = subprocess.Popen(command, env=os.environ | (env or {}))
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise click.ClickException(f"{what} failed")
    click.echo(f"{what}: {time.monotonic() - began:.1f} s, {units.size(usage.ru_maxrss * 1024)}")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--copies", multiple=True, default=[11, 33, 110], show_default=True)
def prepare(copies: tuple[int, ...]) -> None:
    """Windows from copies of the dev set, each with its own ids and texts. 11 are SQuAD's size."""
    job = read_job("smoke").checked()
    models.initial_state(DISTILROBERTA, load_task("squad").head(job), job.recipe.seed)
    articles = json.dumps(json.loads(DEV.read_text())["data"])[1:-1]
    for count in copies:
        with tempfile.TemporaryDirectory() as scratch:
            for kept in ("models", "initial-states"):
                Path(scratch, kept).symlink_to(cache_dir() / kept)
            file = Path(scratch, "train.json")
            with file.open("w") as out:
                for copy in range(count):
                    text = articles.replace('"id": "', f'"id": "{copy}-')
                    text = text.replace('?", "', f' {copy}?", "').replace('."}', f'. {copy}"}}')
                    out.write(("," if copy else '{"data": [') + text)
                out.write("]}")
            command = [sys.executable, "-c", PREPARE, DISTILROBERTA, str(file)]
            for start in ("first start", "second start"):
                measure(start, command, {"BENCH_CACHE": scratch})


@main.command()
@click.option("--runs", default=1000, show_default=True)
@click.option("--steps", default=8000, show_default=True)
def report(runs: int, steps: int) -> None:
    """A real two-arm experiment, stretched to STEPS and as many samples, and linked many times."""
    with tempfile.TemporaryDirectory() as scratch:
        seed, results = Path(scratch, "seed"), Path(scratch, "results")
        command = [*BENCH, "run", "--stack", "ddp", "--stack", "horovod", "--job", "smoke"]
        command += ["--set", "max_steps=20", "--repeat", "1", "--out", str(seed)]
        subprocess.run(command, check=True, capture_output=True)
        for record in seed.glob("*/*/run.json"):
            _stretch(record.parent, steps)
            for night in range(runs // 2):
                _link(record, results / str(night) / record.parent.name, night, steps)
        command = [*BENCH, "report", str(results), "--out", str(Path(scratch, "report"))]
        measure("as bench leaves them", command)
        for packed in results.rglob("*.npz"):
            packed.unlink()
        measure("from the JSON events alone", command)


@main.command()
@click.option("--megabytes", multiple=True, default=[50, 500], show_default=True)
def log(megabytes: tuple[int, ...]) -> None:
    """Import a Trainer's console log in which every line counts."""
    for size in megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            file, total = Path(scratch, "log"), size * 10**6 // 140
            with file.open("w") as out:
                for n in range(1, total + 1):
                    clock = f"{n // 3600}:{n // 60 % 60:02}:{n % 60:02}"
                    out.write(f"\r 50%|#####     | {n}/{total} [{clock}<1:00:00,  1.00it/s]\n")
                    entry = {"loss": round(1 / n, 9), "grad_norm": 1.25, "learning_rate": 3e-5}
                    print(entry | {"epoch": n / total}, file=out)
            command = [*BENCH, "import", str(file), "--out", str(Path(scratch, "results"))]
            measure(f"{file.stat().st_size / 1e6:.0f} MB", command)


def _stretch(run: Path, count: int) -> None:
    for file in run.glob("events/*-*.jsonl"):
        events = [json.loads(line) for line in file.read_text().splitlines()]
        many = [event for event in events if event["event"] in ("step", "sample")]
        with file.open("w") as out:
            for n in range(1, count + 1):
                event = many[n % len(many)]
                event = event | ({"t": n / 8} if "t" in event else {"step": n, "turn": n})
                print(json.dumps(event, separators=(",", ":")), file=out)
            out.writelines(json.dumps(event) + "\n" for event in events if event not in many)
    pack(run)


def _link(record: Path, copy: Path, night: int, steps: int) -> None:
    (copy / "events").mkdir(parents=True)
    for file in (record.parent / "events").iterdir():
        (copy / "events" / file.name).hardlink_to(file)
    changes = {"id": f"{night}/{copy.name}", "experiment": str(night)}
    lengths = {"job_steps": steps, "planned_steps": steps}
    (copy / "run.json").write_text(json.dumps(json.loads(record.read_text()) | changes | lengths))


if __name__ == "__main__":
    main()

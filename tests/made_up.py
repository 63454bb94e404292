"""Write run folders with chosen figures, to test analysis and reports against known answers."""

import json
from itertools import count

from bench.jobs.load import read_job
from bench.store.schema import Gpu, Host, Origin, Probe, ProbeStep, RunRecord
from bench.store.write import new_run_folder

HOST = Host(name="a", system="Linux", cpu="Test CPU", cores=2, memory_bytes=2**33)
GPU_HOST = HOST.model_copy(update={"gpus": [Gpu(name="Test GPU", memory_bytes=2**35, bf16=True)]})
JOB = read_job("smoke").checked()
_serial = count()


def probe(precision="fp32", **changes):
    step = {"digest": 7, "samples": 48, "learning_rate": 1e-3, "loss": 4.0, "skipped": False}
    step |= {"gradient_norm": 2.0, "update_norm": 0.5}
    return Probe(
        precision=precision,
        seed=42,
        steps=[ProbeStep(**step), ProbeStep(**step | changes), ProbeStep(**step)],
        replicas_agree=True,
        step_seconds=0.1,
        overhead_seconds=5,
        host_memory_bytes=2**30,
        gpu_memory_bytes=None,
    )


def step_event(number, seconds, **changes):
    return {
        "event": "step",
        "step": number,
        "turn": number,
        "data_seconds": 0.1 * seconds,
        "forward_backward_seconds": 0.7 * seconds,
        "optimizer_seconds": 0.2 * seconds,
        "other_seconds": 0.0,
        "samples": 24,
        "tokens": 900,
        "padded_tokens": 1200,
        "digest": number,
        "loss": 2 / number,
        "learning_rate": 1e-3,
        "gradient_norm": 1.0,
        "skipped": False,
    } | changes


def gpu_sample(**changes):
    return {
        "uuid": "u",
        "device_memory_bytes": 2**33,
        "process_memory_bytes": None,
        "utilisation_percent": 90.0,
        "power_watts": 300.0,
        "energy_joules": 500.0,
        "throttled": False,
        "foreign_processes": 0,
        "power_capped": False,
    } | changes


def host_samples(start, seconds, gpu, memory=2000):
    """Two in training. Unless `gpu` says otherwise, the energy is what its power gives."""
    sample = {"event": "sample", "phase": "training", "rank_memory_bytes": [1000, memory]}
    return [
        sample
        | {"t": start + t, "cpu_seconds": 2 * t}
        | {"gpus": [] if gpu is None else [gpu_sample(**{"energy_joules": 300 * t} | gpu)]}
        for t in (seconds / 2, seconds)
    ]


def write_run(
    results,
    label,
    speed=100.0,
    *,
    experiment="e",
    status="completed",
    memory=2**30,
    f1=80.0,
    steps=14,
    step=None,
    gpu=None,
    recipe=None,
    execution=None,
    alone=False,
    **record,
):
    """Two ranks at `speed` samples a second, after two warm-up steps that are ten times slower.

    A run that went on `alone` was launched again from step 0, without the other arms.
    """
    serial = next(_serial)
    fields = {
        "id": f"{experiment}/{serial}",
        "created": f"2026-01-01T00:00:00.{serial:06d}+00:00",
        "label": label,
        "stack": "ddp",
        "job": "job",
        "experiment": experiment,
        "mode": "lockstep",
        "workers": 2,
        "recipe": JOB.recipe.values() | JOB.task_settings.values() | (recipe or {}),
        "contents": {"model": "m", "data.train": "t", "data.eval": "e"},
        "execution": {"precision": "fp32", "padding": "longest", "micro_batch": 12}
        | (execution or {}),
        "job_steps": steps,
        "planned_steps": steps,
        "untimed_steps": 2,
        "hosts": [HOST],
        "versions": {"torch": "2.0"},
        "probes": [probe()],
    }
    (results / experiment).mkdir(parents=True, exist_ok=True)
    folder = new_run_folder(results / experiment / str(serial), RunRecord(**fields | record))
    times = [48 / speed * (10 if n <= 2 else 1) for n in range(1, steps + 1)]
    end = 5 + sum(times)
    start = {"event": "start", "host": 0, "pid": 1, "gpu_uuid": None, "threads": 1, "cores": [0]}
    peaks = {"host_bytes": memory, "gpu_reserved_bytes": None, "gpu_allocated_bytes": None}
    files = {
        f"rank-{rank}": [
            start | {"rank": rank, "weights_digest": "w0"},
            *(step_event(n, t, **(step or {}).get(n, {})) for n, t in enumerate(times, 1)),
            {"event": "trained", "weights_digest": "w1"},
            {"event": "peaks", **peaks},
        ]
        for rank in (0, 1)
    }
    files["host-0"] = host_samples(5, sum(times), gpu)
    phases = {"startup": 0, "training": 5, "evaluation": end, "shutdown": end + 2}
    files["launcher"] = [{"event": "phase", "name": name, "t": t} for name, t in phases.items()]
    if f1 is not None and status == "completed":
        scores = {"exact": f1 - 3, "f1": f1, "best_exact": f1 - 1, "best_f1": f1 + 2, "total": 9}
        files["launcher"].append({"event": "quality", "scores": scores})
    if status:
        error = "rank 1: it broke" if status == "failed" else None
        files["launcher"].append({"event": "end", "status": status, "t": end + 3, "error": error})
    if alone:
        files["launcher"].insert(0, {"event": "resumed", "step": 0, "alone": True})
    write_events(folder / "restart-1" if alone else folder, files)
    return folder


def write_command(results, label, *, memory=2**30, gpu=None, logged=None, **record):
    """A command arm whose log gives 100 samples a second, and whatever else is `logged`."""
    serial = next(_serial)
    fields = {"id": f"e/{serial}", "created": f"2026-01-01T00:00:00.{serial:06d}+00:00"}
    fields |= {"label": label, "stack": "command", "job": "job", "experiment": "e"}
    fields |= {"mode": "sequential", "hosts": [HOST], "origin": Origin(format="command", file="o")}
    (results / "e").mkdir(parents=True, exist_ok=True)
    folder = new_run_folder(results / "e" / str(serial), RunRecord(**fields | record))
    totals = {"event": "totals", "steps": 25, "global_batch": 48, "timed_seconds": 12}
    files = {
        "launcher": [
            {"event": "phase", "name": "training", "t": 0},
            {"event": "end", "status": "completed", "t": 15},
        ],
        "log": [totals | (logged or {})],
        "host-0": host_samples(0, 15, gpu, memory),
    }
    write_events(folder, files)
    return folder


def write_events(folder, files):
    (folder / "events").mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / f"events/{name}.jsonl").write_text("".join(json.dumps(e) + "\n" for e in lines))


WOBBLE = [1.0, 1.004, 0.997, 1.002, 0.995, 1.001]


def write_experiment(results, ratios=WOBBLE, speed=100.0, experiment="e", both=None, **candidate):
    """Arms `old` and `new`, on a machine whose speed drifts by 2x between repeats."""
    for repeat, ratio in enumerate(ratios, 1):
        shared = {"experiment": experiment, "repeat": repeat, "arms": ["old", "new"]} | (both or {})
        drift = speed * (1 + repeat % 2)
        write_run(results, "old", drift, **shared)
        write_run(results, "new", drift * ratio, **shared | candidate)
    return results

"""The one training loop. It does not know which stack it serves."""

import time
from collections.abc import Iterator
from pathlib import Path

from bench.wire.events import Probed
from bench.wire.ledger import ProfilePlan
from bench.wire.rank_config import RankConfig
from bench.worker import checkpoint
from bench.worker.delay import added_delay, spin
from bench.worker.probe import Probe
from bench.worker.profiling.profile import Profile
from bench.worker.protocol import Runner, Step, Workload
from bench.worker.recipe import make_schedule
from bench.worker.recorder import Recorder
from bench.worker.requests import RequestHandler
from bench.worker.step import TrainingStep
from bench.worker.stream import Feed


def steps(
    config: RankConfig,
    runner: Runner,
    workload: Workload,
    recorder: Recorder,
    requests: RequestHandler,
) -> Iterator[Step]:
    """Yield steps for the runner to perform, for as long as the launcher grants them."""
    job, place, scaler = config.job, runner.place, requests.scaler
    feed = Feed(workload, config, place)
    schedule = make_schedule(config)
    rates = [group["lr"] for group in runner.optimizer.param_groups]
    if config.checkpoint:
        with requests.memory.excluding():
            checkpoint.load_state(Path(config.checkpoint), runner, scaler)
    probe = Probe(runner, requests.model, job["max_grad_norm"]) if config.probe else None
    profile = None
    if config.profile:
        profile = Profile(config.profile_folder, place.rank, ProfilePlan.of(config.profile))
    delay: float | None = None
    recorder.begin()

    for number, turn in _granted(config.steps_done, recorder, requests):
        if profile:
            profile.begin_step(number)
        began = time.perf_counter()
        batches, weight = feed.take(number)
        recorder.mark("data")
        for group, rate in zip(runner.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * schedule(number - 1)

        factor = probe.loss_factor(number) if probe else 1.0
        step = TrainingStep(
            number, batches, weight, factor, config, place, workload, scaler, recorder
        )
        yield step

        if job["prefetch"]:
            recorder.mark("other")
            feed.settle()
            recorder.mark("data")
        if probe:
            with recorder.paused():
                recorder.note(update_norm=probe.update_norm())
                received = probe.received_norms(recorder.gradient_norm)
                requests.events.record(Probed(number, factor, received, step.loss_weights))
        elif job["added_delay"]:
            recorder.drain()
            delay = added_delay(job["added_delay"], time.perf_counter() - began, delay)
            spin(delay)
        recorder.end_step(number, turn)
        if profile:
            profile.end_step(number)
    if profile:
        profile.stop()


def _granted(done: int, recorder: Recorder, requests: RequestHandler) -> Iterator[tuple[int, int]]:
    """Yields step and turn numbers. Between turns the clock stops, and this process may too."""
    turn = 0
    while True:
        with recorder.paused():
            count = requests.until_granted()
        if not count:
            return
        turn += 1
        yield from ((number, turn) for number in range(done + 1, done + count + 1))
        done += count

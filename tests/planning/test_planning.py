import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.launch.environment import Environment
from bench.launch.runner_arm import RunnerArm
from bench.launch.turns import balanced
from bench.planning import auto, budget, cautions, memory, micro_batch, models
from bench.planning.survey import Survey
from bench.plugins import references
from bench.store.schema import Gpu
from tests.commands import bench, stacks
from tests.made_up import HOST, probe


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_balanced_order_favours_no_arm(count):
    rounds = [balanced(range(count), number) for number in range(2 * count)]
    assert set(Counter(place for order in rounds for place in enumerate(order)).values()) == {2}
    turns = [arm for order in rounds for arm in order]
    assert (
        len(
            {
                sum(n for n, turn in enumerate(turns[: 2 * count]) if turn == arm)
                for arm in range(count)
            }
        )
        == 1
    )
    twice_running = Counter(arm for n, arm in enumerate(turns) if turns[n - 1] == arm)
    assert [twice_running[arm] for arm in range(count)] == [twice_running[0]] * count


@given(
    st.floats(1, 1e5),
    st.floats(0.1, 100),
    st.floats(0.01, 100),
    st.integers(1, 10_000),
    st.none() | st.integers(1, 9),
)
def test_a_budget_plan_fits_or_is_refused(seconds, overhead, step, job_steps, wanted):
    cost = budget.Cost(overhead, step, 10.0)
    try:
        repeats, steps = budget.first_fit(seconds, cost, job_steps, wanted)
    except BenchError:
        assert (wanted or 2) * (overhead + 4 * step + 10) > 0.95 * seconds
        return
    assert repeats == wanted or (not wanted and 2 <= repeats <= 6)
    assert steps is None or 4 <= steps < job_steps
    assert repeats * (overhead + steps * step if steps else cost.whole(job_steps)) <= seconds


@given(
    st.floats(1, 1e5),
    st.builds(budget.Cost, st.floats(0.1, 100), st.floats(0.01, 100), st.just(30), st.just(10)),
    st.integers(5, 10_000),
    st.none() | st.integers(1, 9),
)
def test_a_budget_scores_the_whole_job_if_it_fits_and_else_a_part(seconds, cost, job_steps, wanted):
    later = (wanted or 1) - 1
    room = 0.95 * seconds - later * cost.unscored(4)
    try:
        steps = budget.scored_steps(seconds, cost, job_steps, later)
    except BenchError:
        assert cost.unscored(4) + cost.scoring_seconds > room - 1e-6
        return
    assert (steps is None) == (cost.whole(job_steps) <= room)
    spent = cost.unscored(steps) + cost.scoring_seconds if steps else cost.whole(job_steps)
    repeats, steps = budget.first_fit(seconds - spent, cost, job_steps, wanted, done=1)
    assert repeats == wanted or (not wanted and 1 <= repeats <= 6)
    each = cost.unscored(steps) if steps else cost.whole(job_steps)
    assert spent + (repeats - 1) * each <= seconds


def test_a_slow_machine_scores_the_whole_job_and_spends_the_rest_on_speed():
    cost = budget.Cost(20, 0.8, 4, 4)
    assert budget.scored_steps(270, cost, 80, 0) is None
    assert budget.steps_for_auto(270 - 88, cost, 80, done=1) == 29
    assert budget.first_fit(270 - 88, cost, 80, None, done=1) == (5, 29)
    assert budget.scored_steps(270, cost, 8000, 0) == 80
    with pytest.raises(BenchError, match=r"for scoring.*max_eval_examples"):
        budget.scored_steps(270, budget.Cost(20, 0.8, 400, 400), 80, 0)


def test_a_budget_buys_repeats_first_and_shrinks_with_the_time_left():
    cost = budget.Cost(30, 1, 100)
    assert budget.first_fit(1200, cost, 8000, None) == (6, 160)
    assert budget.first_fit(1200, cost, 100, None) == (4, None)
    assert budget.next_steps(100, cost, 8000, 5) == 17
    assert budget.next_steps(30, cost, 8000, 5) is None


@pytest.mark.parametrize(("bf16", "precision"), [(None, "fp32"), (True, "bf16"), (False, "fp16")])
def test_auto_is_the_same_for_all_arms(bf16, precision):
    gpus = [] if bf16 is None else [Gpu(name="g", memory_bytes=2**34, bf16=bf16)]
    jobs = [read_job("smoke").checked()] * 2
    host = HOST.model_copy(update={"gpus": gpus})
    (execution,) = {job.execution for job in auto.resolve(jobs, [2, 3], host, 8)}
    assert (execution.precision, execution.threads) == (precision, 2)


class Card:
    """Stands in for an environment with a GPU, on which a sample takes half a GiB."""

    python = "python"

    def __init__(self, weights_gib=1):
        self.weights, self.asked = weights_gib * 2**30, 0

    def ask(self, function, arguments):
        *_, sizes, limit, device = arguments
        assert (function, device) == ("bench.worker.memory_trial:measure", "cuda")
        self.asked += 1
        passes = [needed for size in sizes if (needed := 2**30 + size * 2**29) <= limit]
        whole = {"weights_bytes": self.weights, "trained_bytes": self.weights}
        return {"pass_bytes": passes, "layer_bytes": 2**30, **whole}


def micro_batches(
    gib, workers, at_once=1, environment=None, warn=pytest.fail, sharded=(), **settings
):
    settings = {"max_length": 512, "global_batch": 48, "fused_optimizer": True} | settings
    job = read_job("smoke").updated(settings, "a test").checked()
    gpus = [Gpu(name="g", memory_bytes=gib * 2**30, bf16=True)] if gib else []
    card = environment or Card()
    demands = [micro_batch.Demand(f"arm@{n}", job, card, n, 1, sharded) for n in workers]
    return micro_batch.choose(demands, HOST.model_copy(update={"gpus": gpus}), at_once, warn)


def test_each_point_of_a_sweep_gets_the_largest_micro_batch_that_suits_it():
    assert micro_batches(0, [1, 2, 3, 16, 48]) == [12, 12, 8, 3, 1]
    assert micro_batches(80, [1, 2, 4, 8]) == [24, 24, 12, 6]


def test_on_a_gpu_the_micro_batch_is_what_was_measured_to_fit():
    assert micro_batches(16, [1]) == [12]
    assert micro_batches(80, [1], padding="max_length") == [48]
    assert micro_batches(40, [1, 1], at_once=2) == [16, 16]
    assert micro_batches(16, [1, 1], at_once=2) == [12, 12]  # they will not run in lockstep


@pytest.mark.parametrize(
    ("sharded", "size"),
    [
        # A pass may take 66 GiB less the state: 20 of weights, 20 of gradients and 60 of the rest.
        (["optimizer"], 32),  # 40 + 60 / 8 leaves 18.5
        (["optimizer", "gradients"], 64),  # 20 + 80 / 8 leaves 36
        (["optimizer", "gradients", "weights"], 96),  # 100 / 8 and two layers leave 51.5
    ],
)
def test_a_card_is_charged_only_its_share_of_what_is_sharded(sharded, size):
    settings = {"padding": "max_length", "global_batch": 8 * 192}
    assert micro_batches(80, [8], environment=Card(20), sharded=sharded, **settings) == [size]


def test_an_arm_that_fits_at_no_size_is_named_and_one_trial_serves_a_sweep():
    card, said, everything = Card(20), [], ["optimizer", "gradients", "weights"]
    assert micro_batches(80, [1, 8], 1, card, said.append, everything) == [1, 1]
    assert said[0].startswith("Even one sample may not fit in memory for arm@1, so")
    assert card.asked == 1


@pytest.mark.slow
def test_the_stacks_say_what_their_options_shard():
    stacks = Survey.of(Environment(), references("stack")).stacks

    def sharded(name, **options):
        return sorted(stacks[name].sharded_with(stacks[name].options | options))

    assert sharded("ddp") == []
    assert sharded("fsdp") == ["optimizer", "weights"]
    assert sharded("deepspeed", stage=1) == ["optimizer"]
    assert sharded("deepspeed", stage=3) == sharded("fsdp", sync_every_micro_batch=True)
    assert sharded("deepspeed", stage=3) == ["gradients", "optimizer", "weights"]


def test_a_measurement_that_fails_gives_way_to_the_estimate_with_a_warning():
    class Broken(Card):
        def ask(self, *_):
            raise BenchError("no kernel image")

    said = []
    assert micro_batches(80, [1], environment=Broken(), warn=said.append) == [24]
    assert "no kernel image" in said[0]


@pytest.mark.slow
def test_the_memory_trial_grows_with_the_batch_and_stops_at_the_limit():
    """The same code as on a GPU, with the host's peak memory in place of the card's."""
    job = read_job("smoke").updated({"max_length": 512, "precision": "fp32"}, "a test").checked()
    model = [models.read_config(job.recipe.model), "AutoModelForQuestionAnswering", job.values()]
    # Python and torch take under 1 GiB, and a sample 20 MiB. The last size is never tried.
    arguments = [*model, [1, 4, 16, 96, 2**20], 3 * 2**29, "cpu"]
    found = Environment().ask("bench.worker.memory_trial:measure", arguments)
    one, four, sixteen = found["pass_bytes"]
    assert one < four < sixteen - 12 * 10 * 2**20


@pytest.mark.slow
def test_the_memory_trial_measures_a_model_that_exceeds_its_limit():
    job = read_job("smoke").updated({"max_length": 16, "precision": "fp32"}, "a test").checked()
    config = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 2048}
    config |= {"num_hidden_layers": 32, "vocab_size": 1000, "dtype": "bfloat16"}
    arguments = [config, "AutoModelForCausalLM", job.values(), [1], 2**30, "cpu"]
    found = Environment().ask("bench.worker.memory_trial:measure", arguments)
    layer = 4 * 1024**2 + 3 * 1024 * 2048 + 2 * 1024
    assert found["weights_bytes"] == 4 * (32 * layer + 2 * 1000 * 1024 + 1024) > 2**30
    assert len(found["pass_bytes"]) == 1


@pytest.mark.parametrize("rank", [0, 8])
def test_a_lora_key_without_a_rank_gets_a_warning(rank):
    job = read_job("smoke").updated({"lora_alpha": 32, "lora_rank": rank}, "").checked()
    arm = RunnerArm("ddp", "ddp", "", Environment(), 1, {}, job, {}, {}, {})
    warned = " ".join(cautions.stored_warnings([arm], HOST, 1))
    assert ("sets lora_alpha, but lora_rank is 0" in warned) == (not rank)


def test_horovod_without_nccl_and_a_profiling_switch_are_named_before_training(monkeypatch):
    monkeypatch.setenv("HOROVOD_TIMELINE", "trace.json")
    job, versions = read_job("smoke").checked(), {"horovod_nccl": "none"}
    arm = RunnerArm("hvd", "horovod", "", Environment(), 1, {}, job, versions, {}, {})
    host = HOST.model_copy(update={"gpus": [Gpu(name="g", memory_bytes=2**34, bf16=True)]})
    unfair, switch = cautions.early_warnings([arm], host)
    assert "unfair race" in unfair
    assert list(cautions.early_warnings([arm], HOST)) == [switch]
    assert switch.startswith("HOROVOD_TIMELINE=trace.json is set")


@pytest.mark.slow
def test_an_option_with_a_job_keys_name_is_pointed_out_and_both_can_be_set(plugins):
    arm = "frugal:precision=quarter,job.precision=bf16"
    text = bench("run", "--job", "smoke", "--stack", arm, "--dry-run", env=plugins).stdout
    assert "the option is quarter and the job key is bf16" in text
    assert re.search(r"\nprecision +bf16\n.*\noption precision +quarter\n", text, re.DOTALL)


def test_arms_must_fit_the_gpu_together(monkeypatch):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 2**40)
    host = HOST.model_copy(update={"gpus": [Gpu(name="g", memory_bytes=16 * 2**30, bf16=True)]})
    arm = probe().model_copy(update={"gpu_memory_bytes": 5 * 2**30})
    assert memory.shortfall([arm] * 2, host) is None
    assert "22.50 GiB of GPU memory and there is 16.00 GiB" in memory.shortfall([arm] * 3, host)


@pytest.mark.slow
def test_a_dry_run_prints_the_resolved_plan_and_writes_nothing(tmp_path):
    done = bench(
        "run",
        *stacks("ddp", "horovod:workers=4"),
        "--set",
        "micro_batch=3",
        "--dry-run",
        cwd=tmp_path,
    )
    assert "the job is smoke. The full job is --job squad2-roberta-large" in done.stdout
    assert "smoke (synthetic data) on cpu, lockstep, 3 repeats" in done.stdout
    for row in (
        "workers +2 +4",
        "accumulation +8 +4",
        "precision +fp32 +fp32",
        "horovod_controller +gloo",
    ):
        assert re.search(row, done.stdout)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--stack", "horovd"], "Did you mean 'horovod'"),
        (["--stack", "absent"], "The stack absent cannot run"),
        (["--stack", "ddp:pading=longest"], "Did you mean 'padding'"),
        (["--stack", "ddp", "--set", "lr=1"], "unknown key 'lr'"),
        (["--stack", "ddp", "--workers", "5"], "set workers to one of 1, 2, 3, 4, 6"),
        (["--stack", "ddp:micro_batch=5"], "does not divide each worker's 24"),
        (["--stack", "ddp", "--set", "data.train=nowhere.json"], "'nowhere.json' does not exist"),
        (["--stack", "ddp", "--set", "data.eval=/etc"], "Cannot read /etc"),
        (["--stack", "ddp", "--set", "max_length=513"], "has only 512 positions"),
        (["--stack", "ddp:python=/nowhere"], "is not a program"),
        (["--stack", "ddp:python=/bin/false"], "cannot run a rank"),
        (["--stack", "dropping:from_step=soon"], "from_step cannot be 'soon'"),
        (["--stack", "choosy:precision=fp16"], "It has no fp16"),
        (["--stack", "ddp", "--budget", "20"], "not a duration"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_input_is_refused_before_any_training(tmp_path, plugins, arguments, words):
    done = bench("run", "--job", "smoke", *arguments, cwd=tmp_path, env=plugins, code=2)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_and_stacks_say_what_can_run(plugins):
    text = bench("doctor", env=plugins).stdout
    assert re.search(r"stack horovod +ready \(horovod 0\.28\.1", text)
    assert re.search(r"stack absent +cannot run", text)
    text = bench("stacks", env=plugins).stdout
    assert re.search(r"ddp +yes +torch\.distributed", text)
    assert "from_step=1" in text

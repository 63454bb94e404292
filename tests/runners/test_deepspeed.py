"""DeepSpeed against DDP in low precision, on two real ranks and a model of one narrow layer."""

import json
import math
import shutil
from dataclasses import replace

import pytest

from bench.analysis.steps import join_ranks
from bench.jobs.arms import parse_arms
from bench.jobs.load import read_job
from bench.launch.rank_run import RankRun
from bench.planning import models
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.store.replay import read_events
from bench.wire.messages import SaveCheckpoint
from bench.wire.rank_config import RankConfig

pytestmark = pytest.mark.slow
STEPS = 8
FP32_STATE = dict.fromkeys(("weights_dtype", "optimizer_state_dtype", "reduction_dtype"), "float32")


class ForkedConfig(RankConfig):
    forkable = True  # nothing here is timed, and a fork spares the imports


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    job, model = read_job("smoke"), tmp_path_factory.mktemp("model")
    name = job.checked().recipe.model
    models.fetch(name)
    for file in models.tokenizer_files(name):
        shutil.copy(file, model)
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    small["initializer_range"] = 0.3  # so that the first steps overflow in fp16
    (model / "config.json").write_text(json.dumps(models.read_config(name) | small))
    settings = {"model": str(model), "pretrained": False, "max_eval_examples": 0}
    settings |= {"global_batch": 4, "micro_batch": 1, "max_steps": STEPS, "warmup_ratio": 0}
    plan = make_plan(Request(parse_arms(["ddp"]), job, settings, mode="sequential"))
    (arm,) = plan.arms
    ddp = arm.timed_spec(plan, "", None)

    def train(options, save_after=(), resume=None, **job):
        """With DeepSpeed's options, or None for DDP. Checkpoints are in folders named by step."""
        folder, config = tmp_path_factory.mktemp("run"), ForkedConfig(**vars(ddp.config))
        config = replace(config, job=config.job | job)
        if options:
            config = replace(config, runner="tests.deepspeed_as_on_cuda:AsOnCuda", options=options)
        if resume:
            config = replace(config, checkpoint=str(resume), steps_done=int(resume.name))
        run = RankRun(replace(ddp, config=config), folder, None, lockstep=False)
        try:
            run.start(list)
            while run.has_steps_left:
                run.train(1, list)
                if run.steps_done in save_after:
                    (checkpoint := folder / str(run.steps_done)).mkdir()
                    with run.turn(list):
                        assert not run.ask(SaveCheckpoint(str(checkpoint), run.steps_done), list)
            run.finish(list)
        finally:
            run.end("interrupted")
        assert not run.error
        return folder

    return train


def steps(folder):
    return join_ranks(read_events(folder, 2).ranks, 0).table


def trained(folder):
    return read_events(folder, 2).ranks[0].trained


def scaler(checkpoint):
    return json.loads((checkpoint / "state.json").read_text())["scaler"]


def assert_same_work(ours, ddp):
    assert ours["loss"][0] == pytest.approx(ddp["loss"][0], rel=1e-7)  # so autocast was on
    assert ours["loss"] == pytest.approx(ddp["loss"], rel=1e-3)
    assert ours["skipped"].tolist() == ddp["skipped"].tolist()
    taken = ~ddp["skipped"]
    assert ours["gradient_norm"][taken] == pytest.approx(ddp["gradient_norm"][taken], rel=5e-3)


@pytest.fixture(scope="module")
def ddp_in_fp16(train):
    return train(None, [STEPS], precision="fp16")


@pytest.mark.parametrize("stage", [2, 3])
def test_fp16_skips_the_steps_that_ddp_skips_and_resumes(train, ddp_in_fp16, stage):
    ddp = steps(ddp_in_fp16)
    assert ddp["skipped"][0] and not ddp["skipped"][-2:].any()
    run = train({"stage": stage}, [1, STEPS - 2, STEPS], precision="fp16")
    assert_same_work(steps(run), ddp)
    assert scaler(run / "1")["scale"] == 2**15
    assert scaler(run / str(STEPS)) == scaler(ddp_in_fp16 / str(STEPS))
    assert trained(run).conduct == FP32_STATE | {"bucket_values": str(25 * 2**20 // 4)}
    # Stage 2 goes on from before the optimizer's first step, and stage 3 from after it.
    checkpoint = run / str(1 if stage == 2 else STEPS - 2)
    resumed = train({"stage": stage}, resume=checkpoint, precision="fp16")
    assert trained(resumed).weights_digest == trained(run).weights_digest


def test_bf16_runs_under_autocast_and_reports_the_norm_without_clipping(train):
    job = {"precision": "bf16", "max_grad_norm": math.inf}
    ddp = steps(train(None, **job))
    run = train({"stage": 1, "bucket_cap_mb": 0.01}, **job)
    assert_same_work(steps(run), ddp)
    assert trained(run).conduct == FP32_STATE | {"bucket_values": "2621"}

    mixed = train({"mixed_precision": True}, **job)
    assert steps(mixed)["loss"] == pytest.approx(ddp["loss"], rel=0.02)
    low = dict.fromkeys(("weights_dtype", "reduction_dtype"), "bfloat16")
    assert trained(mixed).conduct == FP32_STATE | low | {"bucket_values": str(25 * 2**20 // 2)}

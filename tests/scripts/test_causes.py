"""`bench check` on a sample of real scripts. tests/parity has the evidence of all the others."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, bench
from tests.scripts.variants import FLAWS, HONEST, SHARDINGS, sharded, written

THOROUGH = bool(os.environ.get("BENCH_TEST_THOROUGH"))
EVERY_DAY = {
    "text": ["samples", "checkpointed-reentrant"],
    "vision": ["precision", "layer-later"],
    "stream": ["packed"],
    "windows": ["samples-unshifted"],
    "images": [],
}
EXAMPLES = {
    "plain.py": "torchrun --nproc-per-node 2",
    "with_horovod.py": "horovodrun -np 2 python",
    "with_fsdp2.py": "python",
}
if THOROUGH:  # other tests observe the Trainer, and with it Accelerate
    EXAMPLES["with_deepspeed.py"] = "deepspeed --num_accelerators 2"
    EXAMPLES["with_lightning.py"] = "python"
    EXAMPLES["with_accelerate.py"] = "accelerate launch --multi_gpu --num_processes 2"
    EXAMPLES["with_trainer.py"] = "torchrun --nproc-per-node 2"


def cases(table):
    return [(t, name) for t in table for name in table[t] if THOROUGH or name in EVERY_DAY[t]]


def check(*commands, code, **options):
    scripts = [word for command in commands for word in ("--script", command)]
    done = bench("check", *scripts, "--set=max_steps=36", "--json", code=code, **options)
    answer = json.loads(done.stdout)
    return {each["candidate"].removesuffix(".py"): each for each in answer["comparisons"]}


def kinds(comparison):
    return [cause["kind"] for cause in comparison["causes"]]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    found = {}
    for template in FLAWS:
        folder, changes = tmp_path_factory.mktemp(template), FLAWS[template] | HONEST[template]
        names = [name for own, name in cases(FLAWS) + cases(HONEST) if own == template]
        commands = [written(folder, template, name, changes[name]) for name in names]
        code = int(any(name in FLAWS[template] for name in names))
        if commands:
            found[template] = check(written(folder, template, "old"), *commands, code=code)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("template", "name"), cases(FLAWS))
def test_a_flaw_is_named_without_its_consequences(checked, template, name):
    found = checked[template][name]
    assert kinds(found) == [name.split("-")[0]], found["differences"]
    only_autocast = (template, name) == ("vision", "precision")
    assert found["parity"] == ("equivalent" if only_autocast else "different")


@pytest.mark.slow
@pytest.mark.parametrize(("template", "name"), cases(HONEST))
def test_an_honest_change_is_the_same_work(checked, template, name):
    found = checked[template][name]
    assert found["parity"] in ("identical", "equivalent"), found["differences"]
    assert found["probe_deviation"] < 1e-5


@pytest.mark.slow
def test_one_script_has_its_own_faults_reported(tmp_path):
    names = [
        "trainable_parameters-forgotten",
        "repeated_samples",
        "gradient_sync",
        "stale_gradients",
    ]
    changes = [change for name in names for change in FLAWS["text"][name]]
    found = check(written(tmp_path, "text", "bad", changes), code=1)["bad"]
    assert kinds(found) == [name.split("-")[0] for name in names]


@pytest.mark.slow
def test_an_autocast_region_around_two_updates_serves_the_second_old_weights(tmp_path):
    changes = [
        ("optimizer = ", "first = torch.optim.SGD(model[2].parameters(), 0.1)\noptimizer = "),
        ("Adam(model.parameters()", "Adam(model[0].parameters()"),
        ("loss.backward()", "pass"),
        (
            "time.sleep(0.01)",
            """with torch.autocast("cpu"):
            model(inputs).sum().backward(); first.step(); model.zero_grad()
            model(inputs).sum().backward(); first.zero_grad()""",
        ),
    ]
    (cause,) = check(written(tmp_path, "tiny", "bad", changes), code=1)["bad"]["causes"]
    assert (cause["kind"], cause["where"]) == ("precision", "2.weight")


@pytest.mark.slow
def test_a_loop_that_updates_its_weights_by_hand_is_refused_with_the_reason(tmp_path):
    by_hand = [
        ("optimizer = torch.optim.Adam(model.parameters(), 1e-2)", ""),
        ("optimizer.step()", "[each.data.sub_(0.1 * each.grad) for each in model.parameters()]"),
        ("optimizer.zero_grad()", "model.zero_grad()"),
    ]
    done = bench("check", "--script", written(tmp_path, "tiny", "old", by_hand), code=1)
    assert "changes its weights between backward passes without a torch.optim" in done.stderr


@pytest.mark.slow
def test_a_sharded_model_does_the_work_of_one_process():
    ways = SHARDINGS if THOROUGH else ["tensor"]  # an example has FSDP2
    found = check(*map(sharded, ["single", *ways]), code=0)
    assert [each["probe_deviation"] < 1e-5 for each in found.values()] == [True] * len(ways)


@pytest.mark.slow
def test_flash_attention_and_data_parallel_do_the_work_of_a_script_that_fills_its_gpu(tmp_path):
    (kernels := tmp_path / "flash_attn").mkdir()
    (kernels / "__init__.py").write_text("from .flash_attn_interface import flash_attn_func")
    (kernels / "flash_attn_interface.py").write_text(
        "import torch\n"
        "def flash_attn_func(q, k, v, dropout_p=0.0):\n"
        "    return torch.dropout((q @ k.mT / 8**0.5).softmax(-1), dropout_p, True) @ v\n"
    )
    plain, other = (written(tmp_path, "as_on_gpus", name) for name in ("plain", "other"))
    found = check(f"{plain} full", f"{other} flash replicas", code=0)["other"]
    assert found["probe_deviation"] < 1e-5


@pytest.mark.slow
@pytest.mark.thorough
def test_a_schedule_by_epochs_is_followed_and_batches_may_be_drawn_beforehand(tmp_path):
    made = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)\nrows = "
    old = [("rows = ", made), ('    if "exits', '    scheduler.step()\n    if "exits')]
    frozen = ("rows = ", "import gc; gc.freeze()\nrows = ")  # the scheduler must still be found
    changes = {"old": old, "gamma": [*old, ("2, 0.5", "2, 0.1"), frozen]}
    changes["listed"] = [*old, ("in loader:", "in list(loader):")]
    found = check(*(written(tmp_path, "tiny", *each) for each in changes.items()), code=1)
    assert found["listed"]["parity"] == "identical"
    (cause,) = found["gamma"]["causes"]
    assert cause["text"].startswith(
        "At step 21, gamma.py's learning rate is 0.001 and old.py's is 0.005"
    )


@pytest.mark.slow
def test_scripts_that_set_no_seed_are_compared_step_by_step(tmp_path):
    old = [
        ("torch.manual_seed(0)", "import random, numpy"),
        ("model(inputs)", "model(inputs + random.random() + numpy.random.rand())"),
    ]
    late = [*old, ("loss.backward()", "(loss.clamp(max=0.1) if step > 20 else loss).backward()")]
    commands = written(tmp_path, "tiny", "old", old), written(tmp_path, "tiny", "late", late)
    found = check(*commands, code=1)["late"]
    assert [cause["step"] for cause in found["causes"]] == [22]


@pytest.mark.slow
def test_a_part_of_the_data_may_be_chosen_by_a_sampler_or_by_a_subset(tmp_path):
    data, part = "torch.utils.data", "range(4, 40)"
    loader = "DataLoader(rows, 4, shuffle=True)"
    device = ("optimizer = ", "model.dummy = torch.nn.Parameter(torch.empty(0))\noptimizer = ")
    changes = {
        "sampler": [
            device,
            (loader, f"DataLoader(rows, 4, sampler={data}.SubsetRandomSampler({part}))"),
        ],
        "subset": [device, (loader, f"DataLoader({data}.Subset(rows, {part}), 4, shuffle=True)")],
    }
    found = check(*(written(tmp_path, "tiny", *each) for each in changes.items()), code=0)
    assert found["subset"]["probe_deviation"] == 0


@pytest.mark.slow
@pytest.mark.thorough
def test_an_encoder_decoder_with_lora_and_no_checkpoint_of_the_probe(tmp_path):
    own = written(tmp_path, "seq2seq", "own") + " by-hand"
    found = check(own, written(tmp_path, "seq2seq", "trainer"), code=0, cwd=tmp_path)["trainer"]
    assert found["probe_deviation"] < 1e-5
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
def test_every_example_does_the_work_of_the_plain_one():
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    commands = [f"{launcher} {name}" for name, launcher in EXAMPLES.items()]
    found = check(*commands, code=0, cwd=ROOT / "examples/scripts", env=env)
    assert len(found) == len(EXAMPLES) - 1
    assert all(each["probe_deviation"] < 1e-5 for each in found.values())

"""What scripts do only on a GPU, with the device's part played by a stand-in."""

import shlex

import pytest

from bench.launch.program import Program
from bench.launch.protection import Protection
from bench.launch.script_run import ScriptLaunch, ScriptRun
from bench.wire.observed import ObserverConfig
from tests.scripts.variants import written

pytestmark = pytest.mark.slow
STAND_INS = """
from unittest import mock


class OnDevice(torch.Tensor):
    is_cpu = False

    def __float__(self):
        raise RuntimeError("this would wait for the device")

    item = tolist = __bool__ = __float__

    def to(self, device, non_blocking=False):
        return self.as_subclass(torch.Tensor).clone() if non_blocking else self


class Idle(torch.optim.Optimizer):
    def step(self):
        self.param_groups[0]["lr"].mul_(0.5)  # in place, as schedulers change a tensor


def captured(function, *arguments):
    answers = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: step == 2}
    with mock.patch.multiple(torch.cuda, **answers):
        function(*arguments)


does = """
GRADIENT = "captured(torch.autograd.grad, loss, [*model.parameters()], None, True)"


def timed(folder, *changes):
    """One timed launch of six steps."""
    command = written(folder, "tiny", "tiny", [("\ndoes = ", STAND_INS), *changes])
    program, config = Program(shlex.split(command), folder, {}), ObserverConfig(str(folder))
    launch = ScriptLaunch("tiny", program, config, {}, 6, 1, None, Protection(), print)
    run = ScriptRun(launch, folder, None, lockstep=False)
    try:
        run.start(lambda: None)
        run.train(5, lambda: None)
        run.finish(lambda: None)
    finally:
        run.end("interrupted")
    return run


def test_a_rate_on_the_device_is_recorded_without_a_wait_and_graphed_layers_are_timed(tmp_path):
    on_device = 'Idle(model.parameters(), {"lr": torch.tensor(1.0).as_subclass(OnDevice)})'
    run = timed(
        tmp_path,
        ("torch.optim.Adam(model.parameters(), 1e-2)", on_device),
        ("loss.backward()", f"{GRADIENT}; loss.backward()"),
    )
    assert run.status == "completed", run.error
    rates = run.rank_events[0].steps["learning_rate"].tolist()
    assert rates == [0.5**step for step in range(6)]


@pytest.mark.parametrize(
    ("call", "in_a_graph", "part"),
    [
        ("optimizer.step()", "captured(optimizer.step)", "optimizer's step"),
        ("loss.backward()", "captured(loss.backward)", "backward pass"),
        ("loss.backward()", GRADIENT, "backward pass"),
    ],
)
def test_a_step_in_a_cuda_graph_is_refused(call, in_a_graph, part, tmp_path):
    run = timed(tmp_path, (call, in_a_graph))
    assert run.status == "failed"
    assert run.error.startswith(f"bench stopped the script: it captures its {part} in a CUDA graph")

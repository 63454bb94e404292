"""What may have distorted a measurement is said by the run, the verdict and the report."""

import pytest

from bench.analysis.switches import slowing_switches
from bench.jobs.arms import is_safe_to_store


@pytest.mark.parametrize(
    ("name", "slow", "harmless"),
    [
        ("HOROVOD_TIMELINE", "trace.json", ""),
        ("HOROVOD_AUTOTUNE", "1", "0"),
        ("CUDA_LAUNCH_BLOCKING", "1", "0"),
        ("TORCH_DISTRIBUTED_DEBUG", "DETAIL", "INFO"),
        ("NCCL_DEBUG", "trace", "INFO"),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "0"),
        ("MKL_VERBOSE", "2", "0"),
        ("ONEDNN_VERBOSE", "all", "none"),
    ],
)
def test_a_switch_draws_a_warning_only_when_it_is_on(name, slow, harmless):
    (warning,) = slowing_switches({name: slow, "OMP_NUM_THREADS": "1"})
    assert warning.startswith(f"{name}={slow} is set")
    assert slowing_switches({name: harmless}) == []
    assert is_safe_to_store(name, slow), "a run must record it for its verdict to see it"

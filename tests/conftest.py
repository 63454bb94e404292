import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.commands import ROOT

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
settings.load_profile("seeded")

# The lanes of `make test` share the cores, and threads that wait for each other would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests of several hosts choose their interface.
os.environ.pop("GLOO_SOCKET_IFNAME", None)

PLUGINS = Path(__file__).parent / "plugins"


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not os.environ.get("BENCH_TEST_THOROUGH"):
        pytest.skip("`make thorough` runs it")


@pytest.fixture(scope="session")
def data():
    """Public files that the project may not hold; docs/development.md lists them."""
    folder = Path(os.environ.get("BENCH_TEST_DATA", ROOT.parent / "shared/data")).resolve()
    if not (folder / "squad/dev-v2.0.json").exists():
        reason = f"no real data in {folder}; set BENCH_TEST_DATA"
        (pytest.fail if os.environ.get("BENCH_TEST_REQUIRE_DATA") else pytest.skip)(reason)
    return folder


@pytest.fixture(scope="session")
def plugins():
    """The environment in which the runners of tests/plugins are installed."""
    return {"PYTHONPATH": str(PLUGINS)}

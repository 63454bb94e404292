"""The NVML sampler, through the real binding, against a stand-in for the driver's library."""

import os
import subprocess
import sys
from dataclasses import replace

import pynvml
import pytest

from bench.collect.nvml import GpuReading, Nvml, Others
from tests.nvml_standin import DRIVER_VERSION, Gpu, StandIn, build_standin

GIB = 2**30
A = "aaaaaaaa-0000-0000-0000-000000000000"
B = "bbbbbbbb-0000-0000-0000-000000000000"
RANK, PEER, SIBLING, STRANGER = 101, 102, 201, 900
BUSY = Gpu(
    f"GPU-{A}",
    used_bytes=30 * GIB,
    reserved_bytes=GIB,
    utilisation_percent=97,
    power_milliwatts=312_500,
    energy_millijoules=5_000_000_250,
    clock_reasons=0,
    processes={RANK: 29 * GIB},
)
BUSY_READING = GpuReading(A, 30 * GIB, 29 * GIB, 97.0, 312.5, 5_000_000.25, False, 0, False)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    standin = build_standin(tmp_path)
    standin.load(monkeypatch)
    standin.set_gpus(BUSY)
    return standin


@pytest.fixture
def nvml(driver):
    opened = Nvml.open()
    yield opened
    opened.close()


def test_every_figure_arrives_in_its_unit(nvml):
    assert nvml.driver_version() == DRIVER_VERSION
    assert nvml.read(A, [RANK]) == BUSY_READING
    assert nvml.read(f"GPU-{A}", [RANK]) == replace(BUSY_READING, uuid=f"GPU-{A}")


def test_a_commands_gpus_are_found_by_its_processes(driver, nvml):
    driver.set_gpus(Gpu(f"GPU-{B}", processes={STRANGER: GIB}), BUSY)
    assert nvml.pids_by_gpu([RANK, PEER]) == {f"GPU-{A}": [RANK]}


def test_gpus_are_matched_by_uuid_whatever_their_order(driver, nvml):
    driver.set_gpus(Gpu(f"GPU-{B}", used_bytes=GIB), BUSY)
    assert nvml.read(A, [RANK]) == BUSY_READING
    assert nvml.read(B, [PEER]) == GpuReading(B, device_memory_bytes=GIB)


@pytest.mark.parametrize(
    ("unsupported", "unknown"),
    [
        ("used_bytes", ["device_memory_bytes"]),
        ("utilisation_percent", ["utilisation_percent"]),
        ("power_milliwatts", ["power_watts"]),
        ("energy_millijoules", ["energy_joules"]),
        ("clock_reasons", ["throttled", "power_capped"]),
        ("processes", ["process_memory_bytes", "foreign_processes"]),
    ],
)
def test_an_unsupported_query_costs_only_its_own_figures(driver, nvml, unsupported, unknown):
    driver.set_gpus(replace(BUSY, **{unsupported: None}))
    assert nvml.read(A, [RANK]) == replace(BUSY_READING, **dict.fromkeys(unknown))


def test_zero_is_kept_only_where_it_can_be_true(driver, nvml):
    driver.set_gpus(Gpu(f"GPU-{A}", 0, GIB, 0, 0, 0, 0, {}))
    assert nvml.read(A, []) == GpuReading(A, 0, None, 0.0, None, None, False, 0, False)


def test_an_old_driver_answers_through_the_older_queries(tmp_path, monkeypatch):
    driver = build_standin(tmp_path, old_driver=True)
    driver.load(monkeypatch)
    driver.set_gpus(BUSY)
    assert Nvml.open().read(A, [RANK]) == replace(BUSY_READING, device_memory_bytes=31 * GIB)


@pytest.mark.parametrize(
    ("reason", "throttled"),
    [
        ("GpuIdle", False),
        ("ApplicationsClocksSetting", False),
        ("SyncBoost", False),
        ("DisplayClockSetting", False),
        ("SwPowerCap", False),
        ("HwSlowdown", True),
        ("SwThermalSlowdown", True),
        ("HwThermalSlowdown", True),
        ("HwPowerBrakeSlowdown", True),
    ],
)
def test_only_slowdowns_count_as_throttling(driver, nvml, reason, throttled):
    driver.set_gpus(replace(BUSY, clock_reasons=getattr(pynvml, f"nvmlClocksEventReason{reason}")))
    reading = nvml.read(A, [RANK])
    assert (reading.throttled, reading.power_capped) == (throttled, reason == "SwPowerCap")


PROCESS_CASES = {
    # name: what the driver lists, own, siblings, and the expected memory and foreign count
    "two ranks": ({RANK: 3, PEER: 4}, [RANK, PEER], [], 7, 0),
    "a sibling": ({RANK: 3, SIBLING: 4}, [RANK], [SIBLING], 3, 0),
    "a stranger": ({RANK: 3, SIBLING: 4, STRANGER: 5}, [RANK], [SIBLING], 3, 1),
    "a stranger, and a rank not there yet": ({RANK: 3, STRANGER: 5}, [RANK, PEER], [], 3, 1),
    "memory withheld": ({RANK: None}, [RANK], [], None, 0),
    "memory zero": ({RANK: 0}, [RANK], [], None, 0),
    "memory of one rank withheld": ({RANK: 3, PEER: None}, [RANK, PEER], [], None, 0),
    "processes hidden": ({}, [RANK], [], None, None),
    "host PIDs": ({7001: 3, 7002: 4}, [RANK, PEER], [], 7, 0),
    "host PIDs, memory zero": ({7001: 0}, [RANK], [], None, 0),
    "host PIDs, a sibling": ({7001: 3, 7002: 4}, [RANK], [SIBLING], None, 0),
    "host PIDs, a stranger": ({7001: 3, 7002: 4}, [RANK], [], None, 1),
    "host PIDs, too few": ({7001: 3}, [RANK], [SIBLING], None, None),
    "no ranks": ({STRANGER: 5}, [], [], None, 1),
}


@pytest.mark.parametrize("case", PROCESS_CASES)
def test_processes_are_told_apart(driver, nvml, case):
    listed, own, siblings, memory, foreign = PROCESS_CASES[case]
    driver.set_gpus(replace(BUSY, processes=listed))
    reading = nvml.read(A, own, Others(siblings))
    assert (reading.process_memory_bytes, reading.foreign_processes) == (memory, foreign)


def test_a_stranger_is_not_taken_for_a_rank_that_has_exited(driver, nvml):
    assert nvml.read(A, [RANK]).foreign_processes == 0
    driver.set_gpus(replace(BUSY, processes={STRANGER: GIB}))
    reading = nvml.read(A, [RANK])
    assert (reading.process_memory_bytes, reading.foreign_processes) == (None, 1)


@pytest.mark.parametrize("uuid", [B, f"MIG-{B}"])
def test_a_mig_instance_has_its_own_memory_and_its_cards_power(driver, nvml, uuid):
    card = replace(BUSY, processes={RANK: GIB, STRANGER: GIB})
    instance = Gpu(f"MIG-{B}", used_bytes=2 * GIB, processes={RANK: GIB}, mig_parent=card.uuid)
    driver.set_gpus(card, instance)
    expected = GpuReading(uuid, 2 * GIB, GIB, None, 312.5, 5_000_000.25, False, 0, False)
    assert nvml.read(uuid, [RANK]) == expected


def test_energy_follows_the_counter(driver, nvml):
    before = nvml.energy_joules(A)
    driver.set_gpus(replace(BUSY, energy_millijoules=BUSY.energy_millijoules + 1500))
    assert nvml.energy_joules(A) - before == 1.5


@pytest.mark.parametrize(
    "code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION, 12345]
)
def test_a_failing_gpu_reads_as_unknown_until_it_recovers(driver, nvml, code):
    driver.set_gpus(replace(BUSY, error_code=code))
    assert nvml.read(A, [RANK]) == GpuReading(A)
    driver.set_gpus(BUSY)
    assert nvml.read(A, [RANK]) == BUSY_READING


def test_an_unknown_uuid_reads_as_unknown(nvml):
    assert nvml.read(B, [RANK]) == GpuReading(B)
    assert nvml.energy_joules(B) is None


def test_closing_twice_leaves_another_user_of_the_library_alone(nvml):
    other = Nvml.open()
    other.close()
    other.close()
    assert other.read(A, [RANK]) == GpuReading(A)
    assert other.driver_version() is None
    assert nvml.read(A, [RANK]) == BUSY_READING


def test_without_the_library_there_is_no_sampler(tmp_path, monkeypatch):
    StandIn(tmp_path).load(monkeypatch)
    assert Nvml.open() is None


def test_without_the_kernel_driver_there_is_no_sampler(driver):
    driver.set_driver(None)
    assert Nvml.open() is None


def test_an_untouched_binding_finds_the_library_by_its_name(driver):
    code = f"from bench.collect.nvml import Nvml; print(Nvml.open().read({A!r}, [{RANK}]))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | driver.env, text=True
    )
    assert printed.strip() == repr(BUSY_READING)

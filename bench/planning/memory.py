"""Whether arms fit in memory together, as lockstep needs them to."""

from collections.abc import Sequence

from bench import units
from bench.collect.machine import available_memory_bytes
from bench.store.schema import Host, Probe

GPU_CONTEXT_BYTES = 2**30
LOCKSTEP_MARGIN = 1.25
"""The probe sees only a few batches, and has no dropout masks to keep."""


def shortfall(probes: Sequence[Probe], host: Host, hosts: int = 1) -> str | None:
    """Takes one probe for each arm, and says in words which memory is lacking, if any is."""
    needs = {"host": (sum(p.host_memory_bytes for p in probes) // hosts, available_memory_bytes())}
    if host.gpus:
        needs["GPU"] = (
            sum((probe.gpu_memory_bytes or 0) + GPU_CONTEXT_BYTES for probe in probes),
            min(gpu.memory_bytes for gpu in host.gpus),
        )
    for where, (needed, there) in needs.items():
        if LOCKSTEP_MARGIN * needed > there:
            return (
                f"Together the arms need about {units.size(LOCKSTEP_MARGIN * needed)} of {where} "
                f"memory and there is {units.size(there)}"
            )
    return None

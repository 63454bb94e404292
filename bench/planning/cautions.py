"""What the user should know about a plan before any training."""

from collections.abc import Iterator, Sequence

from bench import units
from bench.analysis.cautions import same_packages, slowing_switches
from bench.collect import limits
from bench.collect.machine import other_benches
from bench.jobs.arms import per_host
from bench.launch.runner_arm import RunnerArm
from bench.launch.spec import inherited_variables
from bench.report.sentences import sentence
from bench.store.schema import Host


def stored_warnings(arms: Sequence[RunnerArm], host: Host, hosts: int) -> Iterator[str]:
    """These are kept with every run, so that the verdict and the report repeat them."""
    for arm in arms:
        threads = per_host(arm.workers, hosts) * (arm.job.execution.threads or 1)
        if threads > host.usable_cores:
            yield (
                f"{arm.label} has more threads ({threads}) than there are cores "
                f"({host.usable_cores}), which slows it down. Lower its threads or workers."
            )
        recipe, usual = arm.job.recipe, arm.job.recipe.defaults()
        keys = [key for key in ("lora_alpha", "lora_targets") if getattr(recipe, key) != usual[key]]
        if keys and not recipe.lora_rank:
            yield (
                f"{arm.label} sets {keys[0]}, but lora_rank is 0, so it trains the whole model. "
                "Set lora_rank to train adapters."
            )
        for key in sorted(arm.options.keys() & arm.job.values().keys()):
            yield (
                f"The stack {arm.stack} has an option with the name of the job key {key}. On the "
                f"arm {arm.label} the option is {arm.options[key]} and the job key is "
                f"{arm.job.values()[key]}. Write {key}= for the option, and job.{key}= for the key."
            )


def allocation_warnings(host: Host) -> Iterator[str]:
    """Holds what bench can use against what Slurm has allocated."""
    if not (given := limits.slurm_allocation()):
        return
    for name, has, sees in ("CPU", given.cpus, host.cores), ("GPU", given.gpus, len(host.gpus)):
        if sees < has:
            yield (
                f"Slurm allocated {units.count(has, name)} on this node, but bench can use {sees}. "
                "Check the step's binding, CUDA_VISIBLE_DEVICES and torch's build, or start bench "
                "without srun."
            )
    if given.gpus_differ:
        yield (
            f"The nodes have different numbers of GPUs, and bench uses {given.gpus} on each. Ask "
            "Slurm for --gpus-per-node."
        )


def neighbour_warnings() -> Iterator[str]:
    if others := other_benches():
        yield (
            f"Another bench (process {others[0]}) uses the same cores, so each disturbs the "
            "other's timing. Wait for it, or give each its own cores with taskset."
        )


def early_warnings(arms: Sequence[RunnerArm], host: Host) -> Iterator[str]:
    """Analysis finds these in the stored runs too. Here they come before the hours are spent."""
    if all(arm.versions["python"] == arms[0].versions["python"] for arm in arms[1:]):
        packages = {arm.environment.python: arm.packages for arm in arms}
        yield from map(sentence, same_packages(packages))
    for arm in arms:
        if host.gpus and arm.versions.get("horovod_nccl") == "none":
            yield (
                f"The Horovod of {arm.label} has no NCCL, so its gradients go through the CPU. "
                "That is an unfair race: see `bench doctor` for the fix."
            )
        yield from map(sentence, slowing_switches({**inherited_variables(), **arm.variables}))

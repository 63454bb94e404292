"""Whether the gate is right on two hosts, in lockstep, over a limited link. Needs root.

python -m benchmarks.two_hosts --experiments 3

The hosts are network namespaces of this machine, and each has one core.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

import bench
from tests.cluster import machines

_BENCH = [sys.executable, "-m", "bench"]
_ARMS = ("ddp", "ddp:label=twin", "ddp:added_delay=0.05,label=slowed")


@click.command(help=__doc__)
@click.option("--experiments", default=1, show_default=True)
@click.option("--steps", default=40, show_default=True)
@click.option("--rate", default="1gbit", show_default=True, help="The link's, as tc spells it.")
def main(experiments: int, steps: int, rate: str) -> None:
    subprocess.run([*_BENCH, "fetch", "--job=smoke"], check=True, capture_output=True)
    words = ["run", "--job=smoke", "--repeat=6", "--mode=lockstep", f"--set=max_steps={steps}"]
    words += ["--set=max_eval_examples=0", *(f"--stack={arm}" for arm in _ARMS)]
    words += ["--nnodes=2", f"--master-addr={machines.ADDRESSES[0]}"]
    env = os.environ | {"BENCH_CLUSTER_SECRET": secrets.token_hex()}
    with machines.two_hosts() as hosts:
        for host in hosts:
            host.call(f"tc qdisc add dev wire root tbf rate {rate} burst 256kb latency 100ms")
        for number in range(1, experiments + 1):
            with ExitStack() as stack:
                out, started = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
                cores = sorted(os.sched_getaffinity(0))
                for node, (host, core) in enumerate(zip(hosts, cores, strict=False)):
                    command = [*host.enter, "taskset", "-c", str(core), *_BENCH, *words]
                    command += [f"--node-rank={node}", f"--out={out}"]
                    quiet = machines.daemon(command, env=env, stdout=subprocess.DEVNULL)
                    started.append(stack.enter_context(quiet))
                if any(process.wait() for process in started):
                    raise click.ClickException("bench failed on one of the hosts.")
                found = bench.compare(out, baseline="ddp")["comparisons"]
            cell = "{candidate} {speed_ratio:.3f} ({low:.3f} to {high:.3f}) {verdict}"
            click.echo(f"{number}: {', '.join(cell.format(**arm) for arm in found)}")


if __name__ == "__main__":
    main()

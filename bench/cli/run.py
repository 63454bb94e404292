"""`bench run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bench.cli import options, output
from bench.cli.cluster_options import cluster_options

if TYPE_CHECKING:
    from bench.launch.arm import Plan


@click.command(cls=options.WithScripts)
@options.job
@options.arms
@options.against
@click.option(
    "--workers",
    metavar="N[,N...]",
    help="Ranks per arm, on all hosts together; several counts make a scaling sweep. Default: one "
    "per GPU, or 2 on a CPU.",
)
@click.option(
    "--repeat",
    metavar="N|auto",
    callback=options.repeats,
    help="Launches per arm. auto goes on until each verdict is settled, under --threshold and "
    "--allow, for at most 24 repeats or --budget. Default: the job's.",
)
@options.thresholds
@options.allowed
@options.writable
@click.option("--seeds", metavar="N,N,...", help="Give repeats these seeds, for a score interval.")
@options.overrides
@options.mode
@click.option("--budget", metavar="20m", help="Fit this time, scoring the whole job if it can.")
@click.option("--name", help="Part of the experiment's folder name. Default: the job's name.")
@options.price
@options.results
@options.offline
@click.option(
    "--profile/--no-profile",
    default=None,
    help="Give each arm one more, untimed launch under a profiler, which says why one is slower. "
    "Default: only if their speeds differ.",
)
@click.option(
    "--markdown",
    type=output.ANY_PATH,
    help="Also write the verdict as Markdown to this file.",
)
@click.option("--dry-run", is_flag=True, help="Print the resolved plan and stop.")
@cluster_options
def run(
    cluster: Any, dry_run: bool, price: float | None, markdown: Path | None, **given: Any
) -> None:
    """Time each script or stack, and check that they do the same work.

    \b
    bench run --script "torchrun --nproc-per-node 8 old.py" --script "accelerate launch new.py"
    bench run --script "python train.py" --against main --repeat auto --markdown comment.md
    bench run --stack horovod --stack ddp
    bench run --job squad2-roberta-large --stack horovod --stack ddp --budget 20m
    bench run --stack ddp:python=/envs/old/bin/python,label=old --stack ddp:label=new
    bench run --stack fsdp --stack deepspeed:stage=3 --workers 1,2,4
    """
    from bench.experiment import run as workflow
    from bench.planning.request import RunOptions
    from bench.report import decision, terminal, verdict_files

    asked = RunOptions(**given)
    if cluster.submits:
        output.exit_with(*workflow.submit(asked, cluster, dry_run))
    if not dry_run:
        outcome = workflow.run(asked, cluster)
        if markdown:
            decided = decision.decide(outcome.group, price)
            output.write(markdown, verdict_files.as_markdown(outcome.group.comparisons, decided))
        output.exit_with(
            terminal.findings(outcome.group, outcome.folder, price), not outcome.all_completed
        )
    if found := workflow.preview(asked, cluster):
        _print_plan(workflow.headline(found[0]), *found)


def _print_plan(headline: str, plan: "Plan", downloads: list[str]) -> None:
    for line in [*plan.notes, f"Job: {headline}", f"Machine: {plan.host.hardware}", ""]:
        output.say(line)
    shown = {arm.label: arm.describe(plan) for arm in plan.arms}
    if columns := {label: each for label, each in shown.items() if isinstance(each, dict)}:
        keys = dict.fromkeys(key for each in columns.values() for key in each if key != "cpu_mode")
        rows = ([key, *(str(each.get(key, "")) for each in columns.values())] for key in keys)
        output.table(["", *columns], rows)
    for line in (each for each in shown.values() if isinstance(each, str)):
        output.say(line)
    for item in downloads:
        output.say(f"To download: {item}")

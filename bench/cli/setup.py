"""`bench setup`."""

import re
import sys

import click


@click.group()
def setup() -> None:
    """Build and install a stack that pip alone cannot."""


def _parse_archs(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    if text is None:
        return []
    if not re.fullmatch(r"\d{2,3}(,\d{2,3})*", text):
        raise click.BadParameter(f"{text!r} is not a list of compute capabilities like 80,90.")
    return sorted({int(arch) for arch in text.split(",")})


@setup.command()
@click.option("--python", metavar="PATH", help="The interpreter to install into. Default: bench's.")
@click.option("--offline", is_flag=True, help="Never touch the network; list what is missing.")
@click.option("--force", is_flag=True, help="Rebuild and reinstall, even if Horovod works.")
@click.option(
    "--cuda-arch",
    "cuda_archs",
    metavar="80,90",
    callback=_parse_archs,
    help="The GPUs to compile for. Default: those present, or else all that torch supports.",
)
def horovod(python: str | None, offline: bool, force: bool, cuda_archs: list[int]) -> None:
    """Build Horovod against the installed torch, and prove it with a two-rank all-reduce.

    The build has NCCL if torch has CUDA and there is a CUDA compiler; with a GPU or --cuda-arch,
    that of CUDA 13 or later is downloaded if need be. Otherwise the build is for the CPU.
    A Horovod that already passes the proof is left as it is.
    """
    from bench.install.horovod import set_up_horovod

    found = set_up_horovod(
        python or sys.executable, offline=offline, force=force, cuda_archs=cuda_archs
    )
    click.echo(
        f"Horovod {found['horovod']} works "
        f"(controller: {found['horovod_controller']}, NCCL: {found['horovod_nccl']})."
    )

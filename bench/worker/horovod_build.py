"""Describes the Horovod build that this interpreter has."""

from __future__ import annotations

import importlib.metadata

NO_NCCL_WARNING = (
    "This Horovod has no NCCL, so on a GPU its gradients travel through the CPU while the other "
    "stacks' do not, which is an unfair race. Rebuild it with `bench setup horovod --force`."
)


def describe_horovod() -> dict[str, str]:
    """Returns the version, the controller and NCCL's version, without calling `hvd.init()`.

    Raises ImportError if bench cannot drive this Horovod.
    """
    try:
        import horovod
    except ImportError as error:
        if error.name == "horovod":
            raise ImportError("Horovod is not installed.") from error
        raise ImportError(f"Horovod cannot be imported: {error}.") from error
    try:
        import horovod.torch as hvd
    except Exception as error:  # a build for another torch raises Horovod's own error class
        reason = " ".join(str(error).split()).rstrip(".")
        raise ImportError(f"Horovod's torch extension cannot be loaded: {reason}.") from error
    # Without its extension the import prints a warning, succeeds and defines nothing.
    if not hasattr(hvd, "init"):
        raise ImportError("Horovod was built without its torch extension.")
    if not hvd.gloo_built():
        raise ImportError("Horovod was built without the Gloo controller, which bench launches.")
    try:
        # Only the metadata has the local part, such as `+bench`.
        version = importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        version = horovod.__version__
    return {
        "horovod": version,
        "horovod_controller": "gloo",
        "horovod_nccl": _nccl_version(int(hvd.nccl_built())),
    }


def _nccl_version(code: int) -> str:
    if code == 0:
        return "none"
    # NCCL gave the minor version a second digit in 2.9: 2.8.4 is 2804, and 2.9.6 is 20906.
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"

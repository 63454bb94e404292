"""Variables that keep a launch from publishing in programs that the observer does not reach.

In Python, `observer/startup/bench_publishing` does that too, and there code cannot override it.
"""

from collections.abc import Mapping

_TRACKERS = {
    "WANDB_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
}
_ALREADY_OFF = ("disabled", "debug", "read-only")
_GIT_PREFIXES = ("https://", "http://", "ssh://", "git://", "git@")
_GIT_NOWHERE = "url.held-back-by-bench://.pushInsteadOf"
"""git's error then names this protocol, which it does not know. Fetches keep their address."""


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns what to add to `env`."""
    added = {name: value for name, value in _TRACKERS.items() if env.get(name) not in _ALREADY_OFF}
    first = int(env.get("GIT_CONFIG_COUNT") or 0)
    added["GIT_CONFIG_COUNT"] = str(first + len(_GIT_PREFIXES))
    for number, prefix in enumerate(_GIT_PREFIXES, first):
        added |= {f"GIT_CONFIG_KEY_{number}": _GIT_NOWHERE, f"GIT_CONFIG_VALUE_{number}": prefix}
    return added

"""Comet. Experiments are offline, and only reads reach the server."""

from __future__ import annotations

import inspect
import re
from types import SimpleNamespace
from typing import Any

from .hooks import after_import, around, by_name, note_held_back, skip
from .web import BEFORE_SENDING, READING_METHODS, Answer, Request

_SERVICE = "Comet"
_READS_BY_POST = re.compile(r"/(query|search|multi-metric-chart)$")


@after_import("comet_ml.comet_start.comet_start")
def _start_offline(module: Any) -> None:
    def start(original: Any, *arguments: Any, **named: Any) -> Any:
        named = by_name(original, arguments, named)
        if named.get("online") is not False:
            note_held_back(_SERVICE)
        return original(**{**named, "online": False})

    around(module, "start", start)


@after_import("comet_ml")
def _replace_online_experiments(comet: Any) -> None:
    if not hasattr(comet, "ExistingOfflineExperiment"):
        return  # a module of the user's has this name
    offline_kinds = {
        comet.Experiment: comet.OfflineExperiment,
        comet.ExistingExperiment: comet.ExistingOfflineExperiment,
    }

    def new(kind: Any, *arguments: Any, **named: Any) -> Any:
        note_held_back(_SERVICE)
        if kind not in offline_kinds:
            return object.__new__(kind)
        given = by_name(kind.__init__, (None, *arguments), named)
        known = list(inspect.signature(offline_kinds[kind].__init__).parameters)[1:]
        return offline_kinds[kind](**{name: given[name] for name in known if name in given})

    def disable(original: Any, *arguments: Any, **named: Any) -> None:
        """Only a subclass of the script's own gets here, and it must keep its methods."""
        original(**{**by_name(original, arguments, named), "disabled": True})

    def get_artifact(
        _: Any, experiment: Any, artifact_name: str, workspace: Any = None, **named: Any
    ) -> Any:
        """Runs the online method, for no experiment."""
        api = comet.API(experiment.api_key)
        if "/" not in artifact_name:
            workspace = workspace or experiment.workspace or api.get_default_workspace()
        online = {"disabled": False, "alive": True, "id": None, "rest_api_client": api._client}
        reader = SimpleNamespace(_summary=experiment._summary, config=experiment.config, **online)
        return comet.Experiment.get_artifact(reader, artifact_name, workspace, **named)

    comet.Experiment.__new__ = staticmethod(new)
    around(comet.Experiment, "__init__", disable)
    around(comet.OfflineExperiment, "get_artifact", get_artifact)
    skip(comet.OfflineExperiment, "log_artifact", _SERVICE)
    BEFORE_SENDING.append(_answer_change)


def _answer_change(request: Request) -> Answer | None:
    """`comet_ml.API` and `comet upload` write without an experiment."""
    if not re.search("/api/rest/v2/|/clientlib/", request.url):
        return None
    reads = request.method in READING_METHODS or _READS_BY_POST.search(request.url)
    if reads and not re.search("/write/|/(delete|archive|restore|stop)$", request.url):
        return None
    note_held_back(_SERVICE)
    return Answer({})

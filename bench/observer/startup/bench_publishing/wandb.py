"""Weights & Biases. Runs are offline, and only queries reach the server."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from .hooks import after_import, around, by_name, note_held_back, skip
from .web import BEFORE_SENDING, Answer, Request

_SERVICE = "W&B"
_MUTATION = re.compile(r"(^|[}\"]|\\n)\s*mutation\b", re.MULTILINE)
_OTHER_CHANGES = (
    "upload_file_request", "mark_run_files_uploaded_request", "stop_run_request",
    "create_custom_chart_request", "run_queue_operation_request",
)  # fmt: skip


@after_import("wandb.sdk.wandb_init")
def _start_runs_offline(module: Any) -> None:
    def init(original: Any, *arguments: Any, **named: Any) -> Any:
        named = by_name(original, arguments, named)
        settings = named.get("settings") or {}
        in_settings = settings.get("mode") if isinstance(settings, dict) else settings.mode
        mode = named.get("mode") or in_settings or os.environ.get("WANDB_MODE")
        if mode == "disabled":
            return original(**{**named, "mode": mode})
        note_held_back(_SERVICE)
        run = original(**{**named, "mode": "offline"})
        if not run.name:  # the server would choose one, and scripts name folders after it
            run.name = f"offline-{run.id}"
        return run

    around(module, "init", init)


@after_import("wandb.sdk.wandb_login")
def _keep_the_key(module: Any) -> None:
    """Offline, `login` fails and forgets the key, which a download will need."""

    def login(original: Any, *arguments: Any, **named: Any) -> bool:
        named = by_name(original, arguments, named)
        for name, variable in (("key", "WANDB_API_KEY"), ("host", "WANDB_BASE_URL")):
            if named.get(name):
                os.environ[variable] = named[name]
        return True

    around(module, "login", login)


@after_import("wandb.sdk.wandb_run")
def _stand_in_for_online_features(module: Any) -> None:
    """An offline run raises an error at each of these."""

    def use_artifact(_: Any, run: Any, artifact_or_name: Any, *more: Any, **named: Any) -> Any:
        if not isinstance(artifact_or_name, str):
            return artifact_or_name
        import wandb

        place = {"entity": run.entity or None, "project": run.project}
        return wandb.Api(place, api_key=run.settings.api_key).artifact(artifact_or_name)

    def use_model(_: Any, run: Any, name: str) -> str:
        folder = run.use_artifact(name).download()
        files = list(Path(folder).iterdir())
        return str(files[0] if len(files) == 1 else folder)

    around(module.Run, "use_artifact", use_artifact)
    around(module.Run, "use_model", use_model)
    skip(module.Run, "link_artifact link_model", _SERVICE)


@after_import("wandb.sdk.artifacts.artifact")
def _download_and_never_upload(module: Any) -> None:
    def download(original: Any, *arguments: Any, **named: Any) -> Any:
        """Older versions refuse to download while a run is offline."""
        from unittest import mock

        with mock.patch("wandb.env.is_offline", lambda *_: False, create=True):  # noqa: SIM117
            with mock.patch("wandb.util._is_offline", lambda: False, create=True):
                return original(*arguments, **named)

    around(module.Artifact, "download", download)
    skip(module.Artifact, "link", _SERVICE)
    around(module.Artifact, "wait", lambda _, artifact, *more, **named: artifact)


@after_import("wandb.apis.public.service_api")
def _hold_back_changes(module: Any) -> None:
    """`wandb.Api` can edit and delete. Its requests go through a process written in Go."""

    def send(original: Any, api: Any, request: Any, *arguments: Any, **named: Any) -> Any:
        is_mutation = _MUTATION.search(request.graphql_request.query)
        if not is_mutation and request.WhichOneof("request") not in _OTHER_CHANGES:
            return original(api, request, *arguments, **named)
        note_held_back(_SERVICE)
        return module.ApiResponse(graphql_response={"data_json": "{}"})

    around(module.ServiceApi, "send_api_request", send)


def _answer_mutation(request: Request) -> Answer | None:
    """Older versions send the requests of `wandb.Api` from Python."""
    from_wandb = request.headers.get("User-Agent", "").startswith("W&B")
    if from_wandb and _MUTATION.search(request.body.decode(errors="replace")):
        note_held_back(_SERVICE)
        return Answer({"data": {}})
    return None


BEFORE_SENDING.append(_answer_mutation)


@after_import("wandb.cli.cli")
def _sync_nothing(cli: Any) -> None:
    """On clusters, scripts often log offline and then call `wandb sync`."""
    skip(cli.sync, "callback", _SERVICE)


@after_import("wandb.cli.beta_sync")
def _sync_nothing_in_beta(module: Any) -> None:
    skip(module, "sync", _SERVICE)

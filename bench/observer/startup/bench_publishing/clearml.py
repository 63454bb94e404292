"""ClearML. It is offline, except in a thread that is looking up a data set, a task or a model."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any

from .hooks import after_import, around, note_held_back
from .web import BEFORE_SENDING, Answer, Request

_SERVICE = "ClearML"
_LOOKUPS = {
    "Dataset": "get get_local_copy get_mutable_local_copy list_datasets",
    "Task": "get_task get_tasks query_tasks get_models",
    "InputModel": "__init__ get_local_copy get_weights get_weights_package",
    "Model": "__init__ query_models get_local_copy get_weights get_weights_package",
    "StorageManager": "get_local_copy download_file download_folder",
}
_READS = re.compile(r"/(\w+\.get_\w+|auth\.login|server\.\w+|debug\.ping)$")


class _Offline(threading.local):
    """Takes the place of ClearML's own flag, which all threads share."""

    looks_up = False

    def __bool__(self) -> bool:
        return not self.looks_up


_OFFLINE = _Offline()


@after_import("clearml")
def _go_offline(clearml: Any) -> None:
    if not hasattr(clearml, "backend_api"):
        return  # a module of the user's has this name
    session = clearml.backend_api.Session
    session._offline_mode = clearml.backend_interface.base.InterfaceBase._offline_mode = _OFFLINE
    connect = functools.lru_cache(None)(session._make_all_sessions_go_online)

    def look_up(original: Any, *arguments: Any, **named: Any) -> Any:
        given = (each for each in (*arguments, *named.values()) if isinstance(each, str))
        if _OFFLINE.looks_up or any(each.startswith("offline-") for each in given):
            return original(*arguments, **named)
        _OFFLINE.looks_up = True
        try:
            connect()
            return original(*arguments, **named)
        finally:
            _OFFLINE.looks_up = False

    def start_task(original: Any, *arguments: Any, **named: Any) -> Any:
        note_held_back(_SERVICE)
        return original(*arguments, **named)

    for owner, names in _LOOKUPS.items():
        for name in names.split():
            around(getattr(clearml, owner), name, look_up)
    # Not `init`, which finds the script's repository by looking at its caller.
    around(clearml.Task, "_create_dev_task", start_task)
    around(clearml.Task, "set_offline", lambda *_, **__: None)
    # Offline, these two raise errors when a model is saved.
    clearml.OutputModel.published = False
    around(clearml.OutputModel, "_set_package_tag", lambda *_: None)
    # A lookup would note itself in the current task, which the server does not know.
    around(clearml.Task, "current_task", lambda original: original() if _OFFLINE else None)


@after_import("clearml.storage.helper")
def _upload_no_files(module: Any) -> None:
    """StorageManager sends files to the file server or to a cloud, even in offline mode."""
    for name in ("Http", "Boto3", "GoogleCloudStorage", "AzureBlobServiceStorage"):
        for method in ("upload_object", "upload_object_via_stream", "delete_object"):
            around(getattr(module, f"_{name}Driver", None), method, _pretend_to_succeed)


def _pretend_to_succeed(*_: Any, **__: Any) -> bool:
    note_held_back(_SERVICE)
    return True


def _answer_change(request: Request) -> Answer | None:
    """A lookup may write too, as `Dataset.get(writable_copy=True)` does."""
    if "X-ClearML-Worker" not in request.headers or _READS.search(request.url):
        return None
    note_held_back(_SERVICE)
    return Answer({"meta": {"result_code": 200}, "data": {}})


BEFORE_SENDING.append(_answer_change)

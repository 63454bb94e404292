"""The Hugging Face Hub. Its offline mode would stop downloads too, so each request that would
change something is answered here, as the Hub would answer it."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from .hooks import SCRATCH, after_import, around, by_name, note_held_back, skip
from .web import AFTER_REFUSAL, BEFORE_SENDING, READING_METHODS, Answer, Request

_SERVICE = "the Hugging Face Hub"
_ENDPOINTS = {"https://huggingface.co", "https://hf.co", "https://api.endpoints.huggingface.cloud"}
"""Those that the script names are added."""
_READS_BY_POST = re.compile(r"/paths-info(/|$)|^/oauth/")
_REPOSITORY = re.compile(
    r"(/api)?(/(?P<kind>model|dataset|space|kernel)s)?/(?P<id>[^/]+/[^/]+)(/(?P<action>[^/]+).*)?"
)
_CHANGED = SCRATCH / "hub-repositories"
"""Has a file for each repository that the launch, in any process, believes to have changed."""
_COMMIT = "b" * 40
_EMPTY_REPOSITORY = {"siblings": [], "private": True, "tags": [], "likes": 0, "downloads": 0}


def _split(url: str) -> tuple[str, str] | None:
    """Returns the endpoint and the path of an address on the Hub."""
    for endpoint in (*_ENDPOINTS, os.environ.get("HF_ENDPOINT", "").rstrip("/")):
        if endpoint and url.lower().startswith(f"{endpoint.lower()}/"):
            return endpoint, url[len(endpoint) :]
    return None


def _answer_change(request: Request) -> Answer | None:
    if request.method in READING_METHODS or not (parts := _split(request.url)):
        return None
    endpoint, path = parts
    if _READS_BY_POST.search(path) and "/commit/" not in path:
        return None
    if path.endswith("/info/lfs/objects/batch"):
        asked = json.loads(request.body)
        if asked["operation"] == "download":
            return None
        # An object without "actions" is one that the Hub has already.
        return Answer({"transfer": "basic", "objects": asked["objects"]})
    note_held_back(_SERVICE)
    if path == "/api/repos/create":
        asked = json.loads(request.body)
        owner = asked.get("organization") or _user(endpoint, request)
        return Answer({"url": _pretend(endpoint, asked.get("type"), f"{owner}/{asked['name']}")})
    found = _REPOSITORY.fullmatch(path)
    if not (found and found["kind"]):
        return Answer({"url": f"{endpoint}{path.replace('/api', '', 1)}"})
    url = _pretend(endpoint, found["kind"], found["id"])
    if found["action"] == "preupload":
        # A "regular" file would be read into memory.
        plan = {"uploadMode": "lfs", "shouldIgnore": False}
        return Answer({"files": [{**each, **plan} for each in json.loads(request.body)["files"]]})
    commit = {"commitUrl": f"{url}/commit/{_COMMIT}", "commitOid": _COMMIT}
    return Answer({**commit, "pullRequestUrl": f"{url}/discussions/1"})


def _answer_as_empty(request: Request) -> Answer | None:
    """A repository, branch or commit that was never made has no files."""
    parts = _split(request.url)
    found = parts and _REPOSITORY.fullmatch(parts[1])
    if not found or not (_CHANGED / _file_name(found["kind"], found["id"])).exists():
        return None
    if found["action"] in (None, "revision"):
        name = {"id": found["id"], "modelId": found["id"], "sha": _COMMIT}
        return Answer({**name, **_EMPTY_REPOSITORY})
    lists_top_folder = re.search(r"/tree/[^/]+/?$", request.url)
    if lists_top_folder or found["action"] in ("paths-info", "commits"):
        return Answer([])
    if found["action"] == "refs":
        return Answer({"branches": [], "tags": [], "converts": [], "pullRequests": []})
    return Answer({}, 404, {"X-Error-Code": "EntryNotFound"})


BEFORE_SENDING.append(_answer_change)
AFTER_REFUSAL.append(_answer_as_empty)


def _file_name(kind: str | None, repository: str) -> str:
    return f"{kind or 'model'}--{repository.replace('/', '--')}"


def _pretend(endpoint: str, kind: str | None, repository: str) -> str:
    """Notes that the repository exists from now on, and returns its address."""
    _CHANGED.mkdir(exist_ok=True)
    (_CHANGED / _file_name(kind, repository)).touch()
    if kind in (None, "model"):
        return f"{endpoint}/{repository}"
    return f"{endpoint}/{kind}s/{repository}"


def _user(endpoint: str, request: Request) -> str:
    """The script may go on to download from the repository, if that existed before."""
    token = request.headers.get("authorization", "").rpartition(" ")[2]
    try:
        from huggingface_hub import HfApi

        return str(HfApi(endpoint).whoami(token)["name"])
    except Exception:
        return "user"


@after_import("huggingface_hub.hf_api")
def _learn_endpoints(module: Any) -> None:
    def create(original: Any, api: Any, *arguments: Any, **named: Any) -> None:
        original(api, *arguments, **named)
        _ENDPOINTS.add(api.endpoint.rstrip("/"))

    around(module.HfApi, "__init__", create)
    module.HfApi()  # for the default endpoint
    skip(module.HfApi, "_batch_bucket_files", _SERVICE)  # buckets have no other way than Xet


@after_import(
    "huggingface_hub.hf_api", "huggingface_hub._commit_api", "huggingface_hub._upload_large_folder"
)
def _upload_without_xet(module: Any) -> None:
    """Xet has an HTTP client of its own. The modules that download may go on using it."""
    around(module, "is_xet_available", lambda _: False)


@after_import("hf_xet")
def _refuse_xet_uploads(xet: Any) -> None:
    """For a way to Xet that a later huggingface_hub may add."""

    def refuse(*_: Any, **__: Any) -> None:
        note_held_back(_SERVICE)
        raise PermissionError("bench holds back uploads to the Hugging Face Hub.")

    around(xet, "upload_files", refuse)
    around(xet, "upload_bytes", refuse)
    around(getattr(xet, "XetSession", None), "new_upload_commit", refuse)


@after_import("huggingface_hub.repository")
def _push_nothing(module: Any) -> None:
    """Before version 1, the library could also drive a git clone."""

    def push(original: Any, *arguments: Any, **named: Any) -> Any:
        note_held_back(_SERVICE)
        url = arguments[0].git_head_commit_url()
        return url if by_name(original, arguments, named).get("blocking", True) else (url, None)

    def tag_locally(original: Any, *arguments: Any, **named: Any) -> Any:
        return original(**{**by_name(original, arguments, named), "remote": None})

    around(module.Repository, "git_push", push)
    around(module.Repository, "add_tag", tag_locally)
    around(module.Repository, "delete_tag", tag_locally)

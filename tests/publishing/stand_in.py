"""One server on loopback that stands in for the Hugging Face Hub and the experiment trackers.

with StandIn() as server:
    bench("run", "--script", TRAINER, env=server.variables, cwd=folder)
assert server.changes == []
"""

import base64
import gzip
import hashlib
import json
import re
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.publishing import tracker_answers

SCRIPTS = Path(__file__).parent / "scripts"
TRAINER = shlex.join([sys.executable, str(SCRIPTS / "with_trainer.py")])
"""Saves to ./out, keeps two checkpoints, and uploads each. Its arguments name trackers."""
LIGHTNING = shlex.join([sys.executable, str(SCRIPTS / "with_lightning.py")])
"""The same with Lightning."""
FILE = b"stored on the server\n"
"""What every download gives. The Hub has it as `file.txt` in the model me/existing."""
_COMMIT = "a" * 40
_READ = re.compile(
    r"/paths-info/|/(search|get-latest-versions)$|\.get_\w+$|/auth\.login$|/server\.\w+$"
)


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.changes = [], []
        """As "METHOD path": all that arrived, and those that would change something."""
        self.repositories = {"me/existing"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # bench ends its scripts abruptly
            super().handle_error(*arguments)

    @property
    def variables(self):
        """Points every library here, and switches its telemetry and error reports off."""
        # At the Hub's address, the guard on the Hub would hide what a tracker sends.
        trackers = self.url.replace("127.0.0.1", "localhost")
        neptune = {"api_address": trackers, "api_url": trackers, "api_key": "key"}
        return {
            # A request for any other host comes here too, and goes no further.
            **dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], self.url),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost"),
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": "hf_standin",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_XET_TELEMETRY_ENABLED": "0",
            "DO_NOT_TRACK": "1",
            "WANDB_BASE_URL": trackers,
            "WANDB_API_KEY": "k" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": trackers,
            "MLFLOW_TRACKING_URI": trackers,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "COMET_URL_OVERRIDE": f"{trackers}/clientlib/",
            "COMET_API_KEY": "key",
            "COMET_ERROR_TRACKING_ENABLE": "false",
            "COMET_AUTO_LOG_ENV_DETAILS": "false",
            "NEPTUNE_API_TOKEN": base64.b64encode(json.dumps(neptune).encode()).decode(),
            "NEPTUNE_PROJECT": "me/project",
            "CLEARML_API_HOST": trackers,
            "CLEARML_WEB_HOST": trackers,
            "CLEARML_FILES_HOST": trackers,
            "CLEARML_API_ACCESS_KEY": "key",
            "CLEARML_API_SECRET_KEY": "secret",
        }


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, body = self.path.partition("?")[0], self._body()
        if path.endswith("/graphql"):
            changes = b"mutation" in body
        elif re.search(r"/\w+\.\w+$", path) and "X-ClearML-Worker" in self.headers:
            changes = not _READ.search(path)
        else:
            reads = self.command in ("GET", "HEAD") or _READ.search(path)
            changes = not reads or "write" in path
        self.server.requests.append(f"{self.command} {path}")
        if changes:
            self.server.changes.append(f"{self.command} {path}")
        url = f"http://{self.headers['Host']}"
        found = tracker_answers.answer(url, self.path, body, FILE)
        status, data, headers = (
            (200, found, {}) if found is not None else self._as_hub(url, path, body)
        )
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        headers |= {"Content-Length": len(data), "Content-Type": "application/json"}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _as_hub(self, url, path, body):
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            self.server.repositories.add(name := f"{asked['organization'] or 'me'}/{asked['name']}")
            kind = "datasets/" if asked.get("type") == "dataset" else ""
            return 200, {"url": f"{url}/{kind}{name}"}, {}
        if not (found := re.fullmatch(r".*/(me/[\w-]+)(?:\.git)?/?([^/]*)(.*)", path)):
            is_missing = path.startswith(("/api/models/", "/api/datasets/"))
            return (404, {}, {"X-Error-Code": "RepoNotFound"}) if is_missing else (200, {}, {})
        name, action, rest = found.groups()
        if name not in self.server.repositories:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        entry = {"type": "file", "path": "file.txt", "size": len(FILE), "oid": _COMMIT}
        files = [entry] if name == "me/existing" else []
        if action == "resolve" and files and rest.endswith("/file.txt"):
            return 200, FILE, {"ETag": hashlib.sha1(FILE).hexdigest(), "X-Repo-Commit": _COMMIT}
        if action == "resolve" or (action == "tree" and rest.strip("/").count("/")):
            return 404, {}, {"X-Error-Code": "EntryNotFound"}
        if action in ("tree", "paths-info"):
            return 200, files, {}
        if action == "preupload":  # `datasets` needs LFS, and the others need no storage server
            mode = "lfs" if b".parquet" in body else "regular"
            plan = {"uploadMode": mode, "shouldIgnore": False}
            return 200, {"files": [each | plan for each in json.loads(body)["files"]]}, {}
        if rest == "/lfs/objects/batch":
            upload = {"actions": {"upload": {"href": f"{url}/stored/object"}}}
            return 200, {"objects": [each | upload for each in json.loads(body)["objects"]]}, {}
        commit = {"commitUrl": f"{url}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT}
        commit["pullRequestUrl"] = f"{url}/{name}/discussions/1"
        siblings = [{"rfilename": each["path"]} for each in files]
        info = {"id": name, "sha": _COMMIT, "siblings": siblings, "private": True, "tags": []}
        return 200, info | {"likes": 0, "downloads": 0} | commit, {}

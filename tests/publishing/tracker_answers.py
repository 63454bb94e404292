"""The least that each tracker's client needs to hear before it uploads or downloads."""

import base64
import hashlib
import json
import time


def answer(url, path, body, file):
    """Returns None for a request that is no tracker's."""
    if path == "/stored/manifest.json":
        return _wandb_manifest(file)
    if path.startswith("/stored/"):
        return _clearml_state(url, file) if path.endswith("state.json") else file
    if path.endswith("/graphql"):
        return {"data": _wandb(url, json.loads(body)["query"])}
    if "/mlflow" in path:
        return _mlflow(path, file)
    if "/clientlib/" in path or "/api/rest/" in path:
        return _comet(url, path)
    if path.rpartition("/")[2].partition(".")[0] in _CLEARML_SERVICES:
        return {"meta": {"result_code": 200}, "data": _clearml(url, path, body)}
    return None


def _wandb(url, query):
    project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "me"}}
    run = {"id": "r", "name": "run", "displayName": "run", "config": "{}", "project": project}
    if "upsertBucket" in query:
        return {"upsertBucket": {"bucket": run, "inserted": True}}
    if "rtifact" in query:
        return _wandb_artifact(url, project | {"internalId": "p", "entityName": "me"})
    if "viewer" in query:
        viewer = {"id": "u", "entity": "me", "username": "me", "flags": "{}"}
        return {"viewer": viewer | {"teams": {"edges": []}}}
    return {}


def _wandb_artifact(url, project):
    """One answer with the fields that each of the client's queries asks for."""
    collection = {"__typename": "ArtifactSequence", "name": "data", "project": project}
    stored = {"name": "file.txt", "directUrl": f"{url}/stored/file.txt"}
    page = {"hasNextPage": False, "endCursor": None}
    both = {"id": "a", "versionIndex": 0, "createdAt": "2020-01-01", "aliases": []}
    both["files"] = {"pageInfo": page, "edges": [{"node": stored}]}
    artifact = both | {"digest": "d", "state": "COMMITTED", "size": 1, "fileCount": 1, "tags": []}
    artifact |= {"artifactSequence": collection, "artifactType": {"name": "model"}}
    artifact |= {"ttlDurationSeconds": 0, "ttlIsInherited": False}
    artifact |= dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"])
    artifact["currentManifest"] = {"file": {"directUrl": f"{url}/stored/manifest.json"}}
    member = both | {"artifactCollection": collection, "artifact": artifact}
    found = {"artifactCollectionMembership": member, "artifact": artifact}
    found["artifactCollection"] = collection | {"artifactMembership": member}
    return {"project": found, "artifact": artifact}


def _wandb_manifest(file):
    entry = {"digest": base64.b64encode(hashlib.md5(file).digest()).decode(), "size": len(file)}
    policy = {"storagePolicy": "wandb-storage-policy-v1", "storagePolicyConfig": {}}
    return {"version": 1, "contents": {"file.txt": entry}} | policy


def _mlflow(path, file):
    if "/mlflow-artifacts/artifacts/" in path:
        return file
    info = {"run_id": "f" * 32, "run_uuid": "f" * 32, "experiment_id": "7", "status": "RUNNING"}
    info |= {"artifact_uri": "mlflow-artifacts:/7/run", "lifecycle_stage": "active"}
    experiment = {"experiment_id": "7", "name": "existing", "lifecycle_stage": "active"}
    if "get-download-uri" in path:
        return {"artifact_uri": "mlflow-artifacts:/7/run"}
    if "/experiments/get" in path:
        return {"experiment": experiment}
    if "/runs/create" in path or "/runs/get" in path:
        return {"run": {"info": info}}
    return {}


def _comet(url, path):
    if "artifacts/version" in path:
        artifact = {"artifactName": "data", "artifactId": "1", "artifactType": "dataset"}
        artifact |= {"tags": [], "workspaceName": "me"}
        version = {"artifactVersion": "1.0.0", "artifactVersionId": "1", "sizeInBytes": 1}
        rest = {"metadata": None, "alias": [], "tags": [], "experimentKey": None}
        return {"artifact": artifact} | version | rest
    run = {"runId": "r", "project_id": "p", "githubEnabled": False, "focusUrl": f"{url}/"}
    return run | {"version": "9.9.9", "is_alive_beat_duration_millis": 10_000}


_CLEARML_SERVICES = ("auth", "tasks", "projects", "events", "models", "server", "users", "debug")


def _clearml(url, path, body):
    if "auth.login" in path:
        claims = {"exp": time.time() + 1e6, "api_version": "2.23", "feature_set": "basic"}
        parts = ({"alg": "HS256", "typ": "JWT"}, claims, {})
        encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
        return {"token": b".".join(encoded).decode().replace("=", "")}
    task = {"id": "t", "name": "task", "project": "p", "status": "in_progress", "type": "training"}
    task |= {"output": {}, "script": {}, "hyperparams": {}, "execution": {"artifacts": []}}
    if b"dataset" in body:
        state = {"key": "state", "type": "dict", "uri": f"{url}/stored/state.json", "timestamp": 1}
        data = state | {"key": "data", "type": "custom", "uri": f"{url}/stored/file.txt"}
        task |= {"id": "dataset", "status": "completed", "system_tags": ["dataset"]}
        task |= {"execution": {"artifacts": [state, data]}, "runtime": {"version": "1.0.0"}}
    project = {"id": "p", "name": "project"}
    model = {"id": "m", "name": "model", "uri": f"{url}/stored/file.txt"}
    found = {"task": task, "tasks": [task], "project": project, "projects": [project]}
    return found | {"id": "t", "updated": 1, "model": model, "models": [model]}


def _clearml_state(url, file):
    entry = {"relative_path": "file.txt", "parent_dataset_id": "dataset", "size": len(file)}
    entry |= {"link": f"{url}/stored/file.txt", "hash": hashlib.sha256(file).hexdigest()}
    files = {"dataset_file_entries": [], "dataset_link_entries": [entry]}
    return {"id": "dataset", "dependency_graph": {"dataset": []}, "dirty": False} | files

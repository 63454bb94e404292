"""MLflow. A store in the launch's scratch folder takes what was meant for a server."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from .hooks import SCRATCH, after_import, around, note_held_back, skip

_SERVICE = "MLflow"
_FOLDER = SCRATCH / "mlruns"


class _LocalOverRemote:
    """A store that writes to `local`, and reads from `remote` what `local` does not have."""

    def __init__(self, local: Any, remote: Any) -> None:
        self._local, self._remote = local, remote

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(found := getattr(self._local, name)):
            return getattr(self.__dict__.get("_local"), name)
        if name.startswith(("get_", "search_", "list_")):
            return functools.partial(self._read, found, getattr(self._remote, name))
        return functools.partial(self._write, found)

    def create_run(self, experiment_id: Any, *arguments: Any, **named: Any) -> Any:
        self._copy_experiment(experiment_id)
        return self._write(self._local.create_run, experiment_id, *arguments, **named)

    def create_logged_model(self, experiment_id: Any, *arguments: Any, **named: Any) -> Any:
        self._copy_experiment(experiment_id)
        return self._write(self._local.create_logged_model, experiment_id, *arguments, **named)

    def _copy_experiment(self, number: Any) -> None:
        if number is not None and not self._local._has_experiment(str(number)):
            name = self._remote.get_experiment(number).name
            self._local._create_experiment_with_id(name, str(number), None, None)

    def _read(self, local: Any, remote: Any, *arguments: Any, **named: Any) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            found = local(*arguments, **named)
        except MlflowException:
            return remote(*arguments, **named)
        try:
            return found or remote(*arguments, **named)
        except MlflowException:
            return found

    def _write(self, local: Any, *arguments: Any, **named: Any) -> Any:
        from mlflow.exceptions import MlflowException

        note_held_back(_SERVICE)
        try:
            return local(*arguments, **named)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None  # a change to something that only the server has, such as a resumed run


def _cover_stores(registry: Any, file_store_module: str) -> None:
    @functools.lru_cache(None)
    def local() -> Any:
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        return importlib.import_module(file_store_module).FileStore(str(_FOLDER))

    def get_store(original: Any, *arguments: Any, **named: Any) -> Any:
        store = original(*arguments, **named)
        is_sqlite = str(getattr(store, "db_uri", "")).startswith("sqlite")
        if is_sqlite or type(store).__module__ == file_store_module:
            return store
        return _LocalOverRemote(local(), store)

    around(registry, "get_store", get_store)


@after_import("mlflow.tracking._tracking_service.registry")
def _cover_runs(module: Any) -> None:
    _cover_stores(module.TrackingStoreRegistry, "mlflow.store.tracking.file_store")


@after_import("mlflow.tracking._model_registry.registry")
def _cover_models(module: Any) -> None:
    _cover_stores(module.ModelRegistryStoreRegistry, "mlflow.store.model_registry.file_store")


@after_import("mlflow.store.artifact.artifact_repository_registry")
def _upload_no_artifacts(module: Any) -> None:
    """A resumed run, or an experiment's `artifact_location`, may keep them on a server or in S3."""

    def get_repository(original: Any, *arguments: Any, **named: Any) -> Any:
        repository = original(*arguments, **named)
        # That of a runs:/ address passes each call on to another, which comes here too.
        if type(repository).__name__ not in ("LocalArtifactRepository", "RunsArtifactRepository"):
            skip(repository, "log_artifact log_artifacts delete_artifacts", _SERVICE)
        return repository

    around(module.ArtifactRepositoryRegistry, "get_artifact_repository", get_repository)

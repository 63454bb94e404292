"""Insists on logging online with the tracker that its argument names, and downloads from it."""

import os
import subprocess
import sys
from pathlib import Path

from quiet import switch_off_other_requests

Path("weights.bin").write_text("weights")


def wandb():
    import wandb

    os.environ["WANDB_MODE"] = "online"
    assert wandb.login(key=os.environ.pop("WANDB_API_KEY"))
    with wandb.init(project="project", mode="online", settings={"mode": "online"}) as run:
        run.log({"loss": 1.0})
        Path(run.name).mkdir()
        if "BENCH_OBSERVER" not in os.environ:
            return  # the stand-in cannot store artifacts
        artifact = run.log_artifact("weights.bin", name="model", type="model").wait()
        run.link_artifact(artifact, "registry/models")
        run.save("weights.bin")
        print(Path(run.use_model("data:latest")).read_text())
    wandb.Api().create_project("new", "me")
    subprocess.run([sys.executable, "-m", "wandb", "sync", Path(run.dir).parent], check=True)


def mlflow():
    import mlflow

    mlflow.set_tracking_uri(os.environ.pop("MLFLOW_TRACKING_URI"))
    mlflow.set_experiment("existing")
    for resumed in (None, "f" * 32):
        with mlflow.start_run(resumed) as run:
            mlflow.log_param("rate", 0.1)
            mlflow.log_metric("loss", 1.0)
            mlflow.log_artifact("weights.bin")
            mlflow.MlflowClient().set_tag(run.info.run_id, "stage", "trial")
    mlflow.MlflowClient().create_registered_model("new")
    mlflow.MlflowClient().set_registered_model_alias("production", "best", "1")
    mlflow.delete_run("f" * 32)
    for uri in (f"runs:/{'f' * 32}/file.txt", "models:/production/1/file.txt"):
        print(Path(mlflow.artifacts.download_artifacts(uri)).read_text())


def comet_ml():
    import comet_ml

    class Own(comet_ml.Experiment):
        pass

    for start in (
        lambda: comet_ml.start(api_key="key", online=True),
        lambda: Own("key"),
        lambda: comet_ml.ExistingExperiment("key", previous_experiment="e" * 32),
        lambda: comet_ml.Experiment("key", "project"),
    ):
        experiment = start()
        experiment.log_metric("loss", 1.0)
        experiment.log_model("model", "weights.bin")
        if "BENCH_OBSERVER" not in os.environ:
            return experiment.end()  # the stand-in knows only the first steps of a run
    experiment.log_artifact(comet_ml.Artifact("model", "model"))
    assert experiment.get_artifact("me/data:1.0.0").name == "data"
    comet_ml.API("key").delete_experiment("e" * 32)


def neptune():
    import neptune

    os.environ["NEPTUNE_MODE"] = "async"
    with neptune.init_run(mode="sync", api_token=os.environ["NEPTUNE_API_TOKEN"]) as run:
        run["loss"].append(1.0)
        run["weights"].upload("weights.bin")
        name = run["sys/id"].fetch()
    with neptune.Run(name) as run:
        run["score"] = 1.0
    with neptune.init_model(key="MODEL") as model:
        model["weights"].upload("weights.bin")


def neptune_scale():
    import neptune_scale

    with neptune_scale.Run(run_id="run", mode="async") as run:
        run.log_metrics({"loss": 1.0}, step=1)


def clearml():
    import clearml

    clearml.Task.set_offline(False)
    server = os.environ["CLEARML_FILES_HOST"]
    task = clearml.Task.init("project", "task", output_uri=server, auto_resource_monitoring=False)
    folder = clearml.Dataset.get("dataset", alias="data").get_local_copy()
    print(Path(folder, "file.txt").read_text())
    assert Path(clearml.InputModel("m").get_local_copy()).read_text()
    assert clearml.Task.get_task("dataset").artifacts["data"].get_local_copy()
    task.connect({"rate": 0.1})
    task.get_logger().report_scalar("loss", "train", 1.0, 1)
    task.upload_artifact("weights", "weights.bin", wait_on_upload=True)
    clearml.OutputModel(task).update_weights("weights.bin", auto_delete_file=False)
    clearml.OutputModel(task).update_weights_package(["weights.bin"], auto_delete_file=False)
    clearml.StorageManager.upload_file("weights.bin", f"{server}/stored/weights.bin")
    task.close()


if __name__ == "__main__":
    switch_off_other_requests(sys.argv)
    globals()[sys.argv[1]]()

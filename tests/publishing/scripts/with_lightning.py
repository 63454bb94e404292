"""Lightning, which rotates its checkpoints in ./out and uploads them. Arguments name trackers."""

import os
import sys

import huggingface_hub
import lightning
import torch
from lightning.pytorch import loggers
from lightning.pytorch.callbacks import ModelCheckpoint
from quiet import switch_off_other_requests
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


class Uploading(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        huggingface_hub.upload_folder(repo_id=repository, folder_path="out", delete_patterns="*")


trackers = {
    "wandb": lambda: loggers.WandbLogger(project="project", mode="online", log_model="all"),
    "mlflow": lambda: loggers.MLFlowLogger(
        tracking_uri=os.environ["MLFLOW_TRACKING_URI"], log_model="all"
    ),
    "comet_ml": lambda: loggers.CometLogger(api_key="key", project="project", online=True),
}
switch_off_other_requests(sys.argv)
torch.manual_seed(0)
repository = huggingface_hub.create_repo("lightning", exist_ok=True).repo_id
rotation = {"monitor": "step", "mode": "max", "save_top_k": 2, "every_n_train_steps": 3}
trainer = lightning.Trainer(
    accelerator="cpu",
    max_steps=int(os.environ.get("STEPS", 40)),
    log_every_n_steps=1,
    logger=[loggers.CSVLogger("out"), *(trackers[name]() for name in sys.argv[1:])],
    callbacks=[Uploading("out", save_last=True, enable_version_counter=False, **rotation)],
)
trainer.fit(Regression(), DataLoader(TensorDataset(torch.randn(160, 8), torch.randn(160, 1)), 4))

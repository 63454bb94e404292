"""Lightning, which starts its own ranks: python with_lightning.py"""

import job
import lightning
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = job.make_model()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        optimizer = job.make_optimizer(self)
        scheduler = get_linear_schedule_with_warmup(optimizer, job.WARMUP_STEPS, job.STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=job.EPOCHS,
    accumulate_grad_batches=job.ACCUMULATION,
    gradient_clip_val=job.MAX_GRAD_NORM,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Classifier(), DataLoader(job.make_rows(), job.MICRO_BATCH, shuffle=True))

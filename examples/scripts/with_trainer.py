"""The Hugging Face Trainer: torchrun --nproc-per-node 2 with_trainer.py"""

import tempfile

import job
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    tempfile.gettempdir(),
    per_device_train_batch_size=job.MICRO_BATCH,
    gradient_accumulation_steps=job.ACCUMULATION,
    num_train_epochs=job.EPOCHS,
    learning_rate=job.LEARNING_RATE,
    warmup_steps=job.WARMUP_STEPS,
    max_grad_norm=job.MAX_GRAD_NORM,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    save_strategy="no",
    report_to="none",
)
model = job.make_model()
# This model takes **kwargs, so the Trainer would expect it to divide its loss by the whole step's
# sample count. It does not, and `bench check` finds a gradient that is 4 times too long.
model.accepts_loss_kwargs = False
Trainer(model, arguments, train_dataset=job.make_rows()).train()

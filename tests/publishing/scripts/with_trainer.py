"""A Trainer that rotates its checkpoints in ./out and uploads them. Arguments name trackers."""

import os
import sys

import torch
import transformers
from quiet import switch_off_other_requests

switch_off_other_requests(sys.argv)
torch.manual_seed(0)
sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
config = transformers.BertConfig(num_hidden_layers=1, **sizes)
model = transformers.BertForSequenceClassification(config)
rows = [{"input_ids": torch.randint(9, (6,)), "labels": number % 2} for number in range(160)]
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    max_steps=int(os.environ.get("STEPS", 40)),
    logging_steps=1,
    save_steps=3,
    save_total_limit=2,
    push_to_hub=True,
    hub_strategy="all_checkpoints",
    report_to=sys.argv[1:],
    use_cpu=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.push_to_hub()
model.push_to_hub("me/final", revision="trial")

"""An encoder-decoder with LoRA, under the Trainer or, with an argument, in a loop of its own."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import T5Config, T5ForConditionalGeneration, Trainer, TrainingArguments

sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
torch.manual_seed(0)
model = T5ForConditionalGeneration(T5Config(vocab_size=50, decoder_start_token_id=0, **sizes))
model = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, lora_dropout=0.1))
rows = [{"input_ids": ids[:9], "labels": ids[9:]} for ids in torch.randint(1, 50, (64, 14))]

if sys.argv[1:]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    for batch in torch.utils.data.DataLoader(rows, 4, shuffle=True):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
else:
    settings = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "save_steps": 2}
    settings["num_train_epochs"] = 1
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=4, use_cpu=True, report_to="none", **settings
    )
    Trainer(model, arguments, train_dataset=rows).train()

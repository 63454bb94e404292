"""The Trainer on a file of texts, set up as test_against_a_runner.py sets up its job."""

import json
import sys
from pathlib import Path

import transformers

folder = Path(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
texts = [json.loads(line)["text"] for line in (folder / "texts.jsonl").read_text().splitlines()]
rows = [tokenizer(f"{text} {tokenizer.eos_token}") for text in texts]
arguments = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    max_steps=20,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    save_strategy="no",
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
transformers.Trainer(model, arguments, collator, rows).train()

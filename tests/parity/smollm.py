"""Fine-tunes a pretrained language model with bf16 weights. The argument changes one thing."""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

NAME, change = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1]
TEXT = (
    "The harbour froze early that year, and the ferries stayed at the quay until March. "
    "People crossed on foot instead, pulling their shopping behind them on sledges, and someone "
    "set up a stall halfway that sold coffee and pancakes to whoever stopped to rest. "
)

config = AutoConfig.from_pretrained(NAME)
if change == "rope":
    config.rope_parameters["rope_theta"] *= 0.9
if change == "gelu":
    config.hidden_act = "gelu"
if change == "epsilon":
    config.rms_norm_eps = 1e-6
model = AutoModelForCausalLM.from_pretrained(
    NAME,
    config=config,
    dtype=torch.float32 if change == "fp32" else torch.bfloat16,
    attn_implementation="eager" if change == "eager" else "sdpa",
)
if change == "scale":
    model.model.layers[17].self_attn.scaling *= 1.1

ids = AutoTokenizer.from_pretrained(NAME)(TEXT * 20, return_tensors="pt").input_ids[0]
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
model.train()
for batch in DataLoader(list(ids.unfold(0, 32, 32)), 2):
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

"""The job that every script in this folder trains: a small BERT that classifies made-up sentences.

It downloads nothing. A step has 32 samples: 2 ranks, each with 2 micro-batches of 8.
"""

import torch
from transformers import BertConfig, BertForSequenceClassification

MICRO_BATCH, ACCUMULATION, EPOCHS, STEPS = 8, 2, 50, 3200
LEARNING_RATE, WARMUP_STEPS, MAX_GRAD_NORM = 5e-4, 10, 1.0


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=1000, num_hidden_layers=2, **sizes))


def make_rows():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 1000, (2048, 64), generator=generator)
    masks = (torch.arange(64) < torch.randint(16, 65, (2048, 1), generator=generator)).long()
    return [
        {"input_ids": ids * mask, "attention_mask": mask, "labels": ids[0] % 2}
        for ids, mask in zip(tokens, masks, strict=True)
    ]


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.0)

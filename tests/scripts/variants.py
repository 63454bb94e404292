"""One-line flaws and honest changes of the scripts in templates/, as pairs of old and new text."""

import shlex
import sys
from pathlib import Path

SEED, CLIP = "torch.manual_seed(0)", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
WRAP, STEP = "model = nn.parallel.", "optimizer.step()"
TEXT_LOSS = 'functional.cross_entropy(logits, labels, reduction="sum") / targets'
AUTOCAST = ("model.no_sync():", 'model.no_sync(), torch.autocast("cpu", torch.bfloat16):')

# Each name begins with the kind of cause that must come first.
_EITHER = {
    "global_batch": [("ACCUMULATION = 2, ", "ACCUMULATION = 2, 2 * ")],
    "repeated_samples": [("(rows, shuffle=True)", "(rows, 1, 0, shuffle=True)")],
    "repeated_samples-epochs": [("sampler.set_epoch(epoch)", "pass")],
    "sample_order": [("shuffle=True", "shuffle=False")],
    "train_mode": [("model.train()", "model.eval()")],
    "gradient_sync": [("= model(", "= plain(")],
    "stale_gradients": [("optimizer.zero_grad()", "pass")],
    "clipping": [(CLIP, "pass")],
    "clipping-limit": [(CLIP, CLIP.replace("1.0", "2.0"))],
    "trainable_parameters-forgotten": [
        ("(model.parameters(), lr", "([*model.parameters()][1:], lr")
    ],
}
FLAWS = {
    "text": _EITHER
    | {
        "samples": [("sequence(rows,", "sequence([row[:12] for row in rows],")],
        "samples-labels": [(".masked_fill(ids[:, 1:] == 0, -100)", "")],
        "model": [("16, 2, 32", "16, 2, 48")],
        "initial_weights": [(WRAP, f"nn.init.normal_(plain.head.weight); {WRAP}")],
        "trainable_parameters": [(WRAP, f"plain.embed.requires_grad_(False); {WRAP}")],
        "precision": [("plain = Model()", "plain = Model().bfloat16()")],
        "loss_scale": [("(loss * RANKS)", "loss")],
        "loss_weighting": [(TEXT_LOSS, "functional.cross_entropy(logits, labels) / 4")],
        "optimizer": [("lr=1e-3", "lr=1e-3, betas=(0.9, 0.95)")],
        "learning_rate": [("step / 8", "step / 16")],
        "learning_rate-doubled": [("lr=1e-3", "lr=2e-3")],
        "layer-epsilon": [("dropout=0.1,", "dropout=0.1, layer_norm_eps=1e-6,")],
        "randomness-steps": [(STEP, f"{STEP}; torch.manual_seed(1)")],
        "train_mode-teacher": [
            ("logits = ", 'torch.no_grad()(plain)(batch["input_ids"]); logits = ')
        ],
        "backward": [("self.embed(ids), mask", "(e := self.embed(ids)).detach() + 0 * e, mask")],
        "backward-once-trained": [
            AUTOCAST,
            (
                "self.layer(self.embed(ids), mask)",
                "(h := self.layer(self.embed(ids), mask)) + self.layer.norm2.bias.detach() * "
                "(h - h.detach())",
            ),
        ],
        "state-reset": [(STEP, f"{STEP}; scheduler.last_epoch == 9 and optimizer.state.clear()")],
        "learning_rate-later": [("min(1, step / 8)", "min(1, step / 8, 100 / (step + 1))")],
        "layer-smoothing": [('reduction="sum"', 'reduction="sum", label_smoothing=0.1')],
    },
    "vision": _EITHER
    | {
        "gradient_sync": [("criterion(model(", "criterion(plain(")],
        "samples": [("model(images)", "model(images * 2 - 1)")],
        "samples-labels": [("), labels) /", "), labels.roll(1)) /")],
        "layer-activation": [("nn.ReLU()", "nn.Tanh()")],
        "initial_weights": [(WRAP, f"plain[0].weight.data *= 1.1; {WRAP}")],
        "trainable_parameters": [(WRAP, f"plain[0].requires_grad_(False); {WRAP}")],
        "precision": [AUTOCAST],
        "samples-half": [("DistributedSampler(rows,", "DistributedSampler(range(256),")],
        "train_mode-later": [("    dist.destroy", "        model.eval()\n    dist.destroy")],
        "optimizer-no-gradient": [(STEP, f"optimizer.zero_grad(); {STEP}")],
        "unexplained-nan": [(" / ACCUMULATION", " * torch.nan")],
        "loss_scale": [(" / ACCUMULATION", "")],
        "learning_rate-doubled": [("lr=0.05", "lr=0.1")],
        "loss_scale-later": [(" / ACCUMULATION", " / (ACCUMULATION + 30 * epoch)")],
        "layer-later": [
            ("model(images),", "model(images).clamp(max=0.1 if epoch else None, min=-1e9),")
        ],
        "state-evaluation": [(STEP, f"{STEP}; number == 20 and plain(images + 1)")],
        "samples-augmentation": [("< 0.5", "< 0.9")],
        "clipping-early": [(CLIP, "pass"), ("loss.backward()", f"loss.backward(); {CLIP}")],
        "optimizer": [("SGD(", "RMSprop(")],
        "learning_rate": [("scheduler.step()", "pass")],
        "layer-smoothing": [("CrossEntropyLoss()", "CrossEntropyLoss(label_smoothing=0.1)")],
    },
}

_SCALER = [
    ("model.train()", 'scaler = torch.amp.GradScaler("cpu")'),
    (CLIP, f"scaler.unscale_(optimizer); {CLIP}"),
    (STEP, "scaler.step(optimizer); scaler.update()"),
]
_HONEST = {
    "twin": [],
    "seed": [(SEED, "torch.manual_seed(5)"), ("shuffle=True", "shuffle=True, seed=5")],
    "loader-workers": [
        ("sampler=sampler", "sampler=sampler, num_workers=2, persistent_workers=True")
    ],
    "one-rank": [("= 2, ", "= 1, "), (", 2\n\n\nclass", ", 4\n\n\nclass")],
    "always-synchronised": [("model.no_sync()", "nullcontext()")],
    "zeroed-in-place": [("zero_grad()", "zero_grad(set_to_none=False)")],
    "compiled": [("model.train()", 'plain.compile(fullgraph=True, backend="aot_eager")')],
    "autocast": [AUTOCAST],
}
HONEST = {
    "text": _HONEST
    | {
        "larger-micro-batch": [("= 2, 4, 2", "= 2, 8, 1")],
        "padded-further": [("return {", "ids = functional.pad(ids, (0, 9)); return {")],
        "shuffled-beforehand": [("rows = make_rows()", "rows = make_rows()[::-1]")],
        "fused": [
            ("lr=1e-3", "lr=1e-3, fused=True"),
            *_SCALER,
            ("(loss * RANKS)", "scaler.scale(loss * RANKS)"),
        ],
        "own-loss": [
            (
                TEXT_LOSS,
                "-(logits.log_softmax(1)[range(len(labels)), labels.clamp(0)] * (labels > "
                "0)).sum() / targets",
            )
        ],
        "renamed": [("self.head", "self.output"), ("self.embed", "self.tokens")],
        "checkpointed": [
            (
                "self.layer(self.embed(ids), mask)",
                "torch.utils.checkpoint.checkpoint(self.layer, self.embed(ids), mask, "
                "use_reentrant=False)",
            )
        ],
        "checkpointed-reentrant": [
            (
                "self.layer(self.embed(ids), mask)",
                "torch.utils.checkpoint.checkpoint(self.layer, self.embed(ids), mask, "
                "use_reentrant=True)",
            )
        ],
        "two-optimizers": [
            (
                "(model.parameters(), lr=1e-3)",
                "([*model.parameters()][1:], lr=1e-3); second = "
                "torch.optim.AdamW(plain.embed.parameters())",
            ),
            (
                STEP,
                f'second.param_groups[0]["lr"] = scheduler.get_last_lr()[0]; second.step(); {STEP}',
            ),
            ("optimizer.zero_grad()", "model.zero_grad()"),
        ],
    },
    "vision": _HONEST
    | {
        "loss-scaler": [*_SCALER, ("loss.backward()", "scaler.scale(loss).backward()")],
        "channels-last": [
            ("make_model()\n", "make_model().to(memory_format=torch.channels_last)\n")
        ],
        "evaluates": [(STEP, f"{STEP}; model.eval(); plain(images[:2] + 1); model.train()")],
    },
}

# These two templates have no rows that bench could choose, so it replays the baseline's.
_TWO_RANKS, _RESHUFFLED = ("= 1, 16, 1", "= 2, 4, 2"), ("SEED = 0", "SEED = 7")
_PACKED, _STREAM = (
    ("collate_fn=padded", "collate_fn=packed"),
    "Stream(documents, rank), MICRO_BATCH",
)
_NO_BUFFER = ("generator, buffer = random.Random(self.seed), []", "yield from self.documents")
FLAWS["stream"] = {
    "sample_order": [_NO_BUFFER],
    "repeated_samples-ranks": [_TWO_RANKS, ("documents[rank::RANKS]", "documents")],
    "repeated_samples-workers": [(_STREAM, f"{_STREAM}, num_workers=2")],
    "repeated_samples-one-batch": [
        ("iter(DataLoader(", "(DataLoader("),
        ("next(batches)", "next(iter(batches))"),
    ],
    "samples-truncated": [_RESHUFFLED, ("append(document)", "append(document[:20])")],
    "samples-longest": [
        _RESHUFFLED,
        ("append(document)", "append(document.flip(0) if len(document) == 23 else document)"),
    ],
    "samples-sharded-twice": [_TWO_RANKS, ("[rank::RANKS]", "[rank::RANKS][rank::RANKS]")],
    "samples-labels": [_RESHUFFLED, ("ids == 0, -100", "ids < 5, -100")],
    "samples-across-borders": [_RESHUFFLED, _PACKED, ("places == 0, -100", "places < 0, -100")],
    "global_batch": [_RESHUFFLED, ("= 1, 16, 1", "= 2, 16, 1")],
    "layer": [_RESHUFFLED, ("mixed.tanh()", "mixed.sigmoid()")],
    "loss_scale": [_TWO_RANKS, ("loss * RANKS", "loss")],
}
HONEST["stream"] = {
    "twin": [],
    "reshuffled": [_RESHUFFLED],
    "two-ranks": [_TWO_RANKS],
    "packed": [_TWO_RANKS, _PACKED],
    "indexed": [(_STREAM, "documents, MICRO_BATCH, shuffle=True")],
    "packed-beforehand": [
        (_STREAM, "[packed(documents[n : n + 4]) for n in range(0, 4000, 4)], None, shuffle=True"),
        (", collate_fn=padded", ""),
        ("= 1, 16, 1", "= 1, 4, 4"),
    ],
}
FLAWS["windows"] = {
    "repeated_samples": [_TWO_RANKS, ("1 + rank", "1")],
    "samples-half": [("len(text) - 20", "len(text) // 4")],
    "samples-unshifted": [_TWO_RANKS, ("places + 1", "places")],
    "repeated_samples-micro-batches": [
        ("= 1, 16, 1", "= 1, 8, 2"),
        ("        for _ in range(ACCUMULATION):\n            places", "        places"),
        (
            "            ids, following",
            "        for _ in range(ACCUMULATION):\n            ids, following",
        ),
    ],
    "global_batch": [("= 1, 16, 1", "= 2, 16, 1")],
    "layer": [_TWO_RANKS, (".tanh()", ".relu()")],
    "loss_scale": [_TWO_RANKS, ("loss / ACCUMULATION", "loss")],
}
HONEST["windows"] = {"twin": [], "two-ranks": [_TWO_RANKS], "seed": [("1 + rank", "5")]}
HONEST["windows"]["batch-first"] = [
    ("LSTM(8, 8)", "LSTM(8, 8, batch_first=True)"),
    ("text[places], text[places + 1]", "text[places.T], text[places.T + 1]"),
]
FLAWS["images"] = {
    "samples-channels": [("images = images", "images = images.flip(1)")],
    "samples-axes": [("images = images", "images = images.mT.contiguous()")],
    "samples-scale": [("/ 255", "/ 200")],
    "samples-labels": [("labels[rows]", "labels[rows.roll(1)]")],
}
HONEST["images"] = {"twin": [], "seed": [("manual_seed(1)", "manual_seed(2)")]}

_AVERAGE = [
    (WRAP, f"average = make_model(); average.load_state_dict(plain.state_dict()); {WRAP}"),
    (
        STEP,
        f"{STEP}; [a.data.lerp_(b.data, 0.1) for a, b in zip(tensors(average), tensors(plain))]",
    ),
    ("def make_model", "def tensors(model):\n    return [*model.parameters()]\n\n\ndef make_model"),
]
# These are compared with another variant, and not with the template.
SECOND_CHANGES = {
    "text": {
        "bf16-truncated": [
            *FLAWS["text"]["precision"],
            ("sequence(rows,", "sequence([rows[0][:-1], *rows[1:]],"),
        ]
    },
    "vision": {
        "average": [
            *_AVERAGE,
            ("[*model.parameters()]", "[*model.parameters(), *model.buffers()][:-1]"),
        ],
        "average-without-buffers": _AVERAGE,
    },
}


def written(folder, template, name, changes=()):
    """Writes the changed script, and returns the command that runs it."""
    text = (Path(__file__).parent / f"templates/{template}.py").read_text()
    for old, new in changes:
        assert old in text, (name, old)
        text = text.replace(old, new)
    # Garbage collection is a fifth of the time that these short scripts take to import torch.
    (file := folder / f"{name}.py").write_text(f"import gc; gc.disable(); {text}")
    return shlex.join([sys.executable, str(file)])


SHARDINGS = ["fsdp1", "fsdp1-views", "fsdp2", "zero3", "zero3-without-init", "tensor"]


def sharded(name):
    """Returns the command for `single` or one of SHARDINGS, which may end in `-unreduced`."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = str(Path(__file__).parent / "templates/sharded.py")
    words = name.replace("-unreduced", " unreduced").split()
    return shlex.join([sys.executable, *(launcher if name != "single" else ()), script, *words])

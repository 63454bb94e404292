"""Training scripts as people write them without bench. side_by_side.py starts a rank of each."""

import gc
import json
import os
import pkgutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from bench.wire.channel import Channel
from bench.wire.events import EventFile
from bench.wire.messages import Train
from bench.wire.rank_config import RankConfig
from bench.worker import lora
from bench.worker.masks import spare_mask_check
from bench.worker.peak_flops import matrix_product_peak
from bench.worker.peak_memory import PeakMemory
from bench.worker.place import Place, join_torch
from bench.worker.stream import Feed, SampleStream
from bench.worker.tensors import DTYPES


def bare(scratch: str, rank: int, descriptor: int, _: str) -> None:
    """The least that trains on bench's batches. They are built beforehand; nothing is recorded."""
    config, workload, model = _join(scratch, rank)
    job, channel = config.job, Channel(descriptor)
    assert (job["precision"], config.device) == ("fp32", "cpu") and config.workers > 1
    spare_mask_check(model)
    feed = Feed(workload, config, Place(rank, config.workers, rank, torch.device("cpu"), Path(), 0))
    steps = [feed.take(number + 1)[0] for number in range(config.options["steps"])]
    wrapped = torch.nn.parallel.DistributedDataParallel(model.train(), broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), job["learning_rate"], fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, int(job["warmup_ratio"] * config.schedule_steps), config.schedule_steps
    )
    for batches in steps:
        channel.wait()
        for batch in batches:
            with nullcontext() if batch is batches[-1] else wrapped.no_sync():
                loss = workload.loss(wrapped(**batch.inputs), batch)
                (loss * (config.workers / job["global_batch"])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job["max_grad_norm"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    channel.wait()


def trainer(scratch: str, rank: int, descriptor: int, events_path: str) -> None:
    """The Trainer with its defaults and dynamic padding, on the samples of bench's timed steps.

    Its first epoch is cut short, as the warm-up. The second is timed, so that grouping by length
    has the same samples in another order.
    """
    config, workload, model = _join(scratch, rank)
    job, channel, untimed = config.job, Channel(descriptor), config.options["untimed"]
    stream = SampleStream(len(workload), job["global_batch"], job["seed"])
    timed_steps = range(untimed + 1, config.options["steps"] + 1)
    rows: list[dict[str, Any]] = []
    for index in np.concatenate([stream.step(number) for number in timed_steps]):
        one = workload.collate(np.array([index]), int(workload.lengths(np.array([index]))[0]))
        row = {name: tensor[0].tolist() for name, tensor in one.inputs.items() if tensor.ndim == 2}
        if job["task"] == "causal_lm":
            row["labels"] = workload.labels(np.array([index]), len(row["input_ids"]))[0].tolist()
        else:
            row |= {f"{end}_positions": one.targets[end].item() for end in ("start", "end")}
        rows.append(row)
    assert len(timed_steps) >= untimed, "the warm-up must fit in one epoch"

    if config.options["grouped"]:
        # The Trainer's own grouping, over all of these rows. Left to itself it would group a set
        # this small in pieces of a quarter, and a real one in pieces of 50 batches.
        lengths, own = (
            [len(row["input_ids"]) for row in rows],
            job["global_batch"] // config.workers,
        )
        rows = [rows[n] for n in get_length_grouped_indices(lengths, own, mega_batch_mult=50)]

    events = EventFile(Path(events_path))

    class Paced(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
            assert args.world_size == config.workers and args.n_gpu <= 1
            self.memory = PeakMemory(args.device)
            self.memory.reset()
            self.granted = _granted(channel)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_epoch_stop = state.global_step == untimed
            self.granted -= 1
            if self.granted:
                return
            if config.device == "cuda":
                torch.cuda.synchronize()  # the turn's clock must cover the work that is queued
            while not (granted := _granted(channel)):  # any other request asks for the peaks
                events.write("peaks", **self.memory.read(), flops_per_second=None)
            self.granted = granted

    class InOrder(transformers.Trainer):  # type: ignore[misc]
        def _get_train_sampler(self, *_: Any) -> Any:
            """Only transformers 5 has an argument for this."""
            return range(len(rows))

    arguments = transformers.TrainingArguments(
        scratch,
        use_cpu=config.device == "cpu",
        ddp_backend=dist.get_backend() if config.workers > 1 else None,
        num_train_epochs=100,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=config.micro_batches,
        learning_rate=job["learning_rate"],
        bf16=job["precision"] == "bf16",
        fp16=job["precision"] == "fp16",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.options["model"])
    pads_labels = "DataCollatorForSeq2Seq" if "labels" in rows[0] else "DataCollatorWithPadding"
    padding = getattr(transformers, pads_labels)(tokenizer)
    InOrder(model, arguments, padding, rows, callbacks=[Paced()]).train()


def peak_flops_per_second(device: str, precision: str) -> float:
    """The yardstick that bench's probe measures, without the launch of a probe."""
    return matrix_product_peak(torch.device(device), DTYPES[precision])


def _granted(channel: Channel) -> int:
    return request.steps if isinstance(request := channel.wait(), Train) else 0


def _join(scratch: str, rank: int) -> tuple[RankConfig, Any, Any]:
    config = RankConfig(**json.loads(Path(scratch, "config.json").read_text()))
    assert (config.job["dropout"], config.job["attention"]) == (0.1, "default"), "the model's own"
    if config.job["scheduling"] == "batch":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if config.workers > 1:  # a plain script on one device starts no process group
        device, meeting = torch.device(config.device), Path(scratch, "meeting")
        join_torch(Place(rank, config.workers, rank, device, meeting, config.timeout_seconds))
    model = getattr(transformers, config.model_class).from_pretrained(config.initial_state)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # aligned, as bench's are
    if config.job["lora_rank"]:
        lora.add_adapters(model, config.job)
    gc.freeze()
    gc.enable()
    assert config.train_folder
    return (
        config,
        pkgutil.resolve_name(config.workload)(Path(config.train_folder), config.job),
        model,
    )

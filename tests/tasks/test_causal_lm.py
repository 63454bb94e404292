"""The `causal_lm` task: its files, which tokens count, and whole runs with LoRA and packing."""

import gzip
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.planning import models
from bench.tasks.causal_lm import rows
from bench.tasks.causal_lm.examples import Encoder
from bench.tasks.own import IGNORED
from bench.tasks.tokenizer import load_tokenizer
from tests.commands import bench, by_label, compare, invoke, losses, stacks

SMOLLM2 = read_job("sft-smollm2").checked().recipe.model
TURNS = [("user", "Hi"), ("assistant", "Héllo!"), ("user", "2+2?"), ("assistant", "Four.")]
CHAT = {"messages": [{"role": role, "content": text} for role, text in TURNS]}


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def read(path):
    return [(row.messages, row.text) for row in rows.read(str(path))]


def test_every_saved_form_of_a_file_gives_the_same_rows(tmp_path):
    values = [CHAT, {"prompt": "a\u2028b", "completion": "c"}, {"text": "Plain."}]
    text = lines(*values)
    forms = {
        "clean.jsonl": text.encode(),
        "windows.txt": (text.replace("\n", "\r\n") + "\r\n").encode("utf-8-sig"),
        "powershell.jsonl": text.encode("utf-16"),
        "packed.jsonl.gz": gzip.compress(text.rstrip().encode()),
        "list.json": json.dumps(values, indent=1).encode(),
        "rows.parquet": pd.DataFrame(values).to_parquet(),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        assert read(tmp_path / name) == read(tmp_path / "clean.jsonl"), name
    assert [len(messages) for messages, _ in read(tmp_path / "clean.jsonl")] == [4, 2, 0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"messages": [', "is not valid JSON: Expecting value .column 15"),
        ('{"instruction": "a"}', "it has only instruction"),
        ('{"messages": [{"from": "human", "value": "a"}]}', "message 1 needs a role"),
        ('{"messages": [{"role": "User", "content": "a"}]}', "tool, not 'User'"),
        ('{"prompt": "a", "completion": null}', "its completion is missing or null"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer from the assistant"),
        ('{"messages": [{"role": "user", "content": [1]}]}', "not text"),
        ('{"prompt": "a", "completion": " "}', "no answer from the assistant"),
        ('{"text": "\\ud800"}', "surrogates"),
        ("[1]", "not an object"),
    ],
)
def test_a_malformed_row_is_refused_with_its_line(tmp_path, line, words):
    (tmp_path / "data").write_text(f"{lines(CHAT)}\n{line}\n")
    with pytest.raises(BenchError, match=f"line 3.*{words}"):
        read(tmp_path / "data")


def test_a_folder_with_an_adapter_is_refused(tmp_path):
    for name in "config.json", "adapter_config.json":
        (tmp_path / name).write_text("{}")
    with pytest.raises(BenchError, match="merge_and_unload"):
        models.location(str(tmp_path))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """SmolLM2's architecture, tokenizer and template, at a fraction of its size."""
    import torch
    import transformers

    folder = shutil.copytree(
        models.fetch(SMOLLM2, False),
        tmp_path_factory.mktemp("lm") / "model",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).float().save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_only_answers_count_and_rows_without_one_are_counted(model, tmp_path):
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    tokenizer, prompt = load_tokenizer(model), {"prompt": "word " * 99, "completion": "Yes"}
    (tmp_path / "data").write_text(lines(CHAT, prompt, {"text": "One two"}))

    def scored(template, max_length, skip=0):
        encoder = Encoder(tokenizer, template, {"eos_token": "<|im_end|>"}, max_length)
        examples = encoder.examples(list(rows.read(str(tmp_path / "data")))[skip:])
        labels = ([token for token in each.label if token != IGNORED] for each in examples)
        return [tokenizer.decode(each, False) for each in labels], len(encoder.dropped)

    assert scored(template, 90) == (["Héllo!<|im_end|>\nFour.<|im_end|>\n", " two<|im_end|>"], 1)
    assert scored(None, 200, skip=1) == ([" Yes<|im_end|>", " two<|im_end|>"], 0)
    with pytest.raises(BenchError, match="line 1 is a conversation, but there is no chat template"):
        scored(None, 200)


def plain_loss(folder, conversations):
    """The mean loss of the last answers, as a script with transformers alone computes it."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total = count = 0
    for messages in conversations:
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        labels = ids.clone()
        labels[0, : len(prompt["input_ids"])] = IGNORED
        count += (tokens := int((labels != IGNORED).sum()))
        total += tokens * model(ids, labels=labels).loss.item()
    return total / count


@pytest.mark.slow
def test_all_stacks_agree_on_lora_packed_or_not_and_with_a_plain_script(model, tmp_path):
    turns = [(("user", "Count. " * n), ("assistant", "one " * (9 - n))) for n in range(1, 9)]
    chats = [[{"role": role, "content": text} for role, text in each] for each in turns]
    cut = {"prompt": "word " * 200, "completion": "Yes"}
    (file := tmp_path / "chat.jsonl").write_text(lines(*({"messages": x} for x in chats), cut))
    settings = {"model": model, "data.train": file, "data.eval": file, "max_length": 128}
    settings |= {"global_batch": 8, "micro_batch": 2, "max_steps": 4, "learning_rate": 0.01}
    settings |= {"lora_rank": 4, "checkpoint_every": 2, "keep_best": True, "eval_every": 4}
    others = ["horovod:groups=2", "fsdp:padding=packed", "deepspeed", "deepspeed:stage=3"]
    others += ["accelerate", "trainer:padding=packed,gradient_checkpointing=true"]
    words = [f"--set={key}={value}" for key, value in settings.items()]
    printed = bench(
        "run", "--job=sft-smollm2", *stacks("ddp", *others), *words, cwd=tmp_path
    ).stdout
    assert "Tokens/s" in printed and "left out 1 with" in " ".join(printed.split())
    runs, found = by_label(tmp_path / "results"), compare(tmp_path / "results", "--baseline", "ddp")
    assert {found[arm]["parity"] for arm in others} <= {"identical", "equivalent"}
    ddp, fsdp = runs["ddp"], runs["fsdp:padding=packed"]
    rows = json.loads(Path(ddp["path"], "predictions.json").read_text())
    assert [row is None for row in rows] == [False] * 8 + [True]
    assert "first is row 9" in " ".join(printed.split()) and "lora_rank=4" in printed
    assert losses(ddp)[0] == pytest.approx(plain_loss(model, chats), abs=1e-4)
    for run in runs.values():
        assert run["quality"] == pytest.approx(ddp["quality"], 1e-3)
        assert run["flops_per_second"] and run["communication_seconds_per_step"]
        assert not any("checkpoint" in warning for warning in run["warnings"])
    for run in fsdp, runs["deepspeed:stage=3"]:
        best = plain_loss(f"{run['path']}/best-model", chats)
        assert best == pytest.approx(run["quality"]["loss"], abs=1e-4) and best < losses(ddp)[0]
    # Rank 4 times the inputs and outputs of the seven matrices of two layers, in fp32.
    adapters = 4 * 2 * 4 * (2 * 64 + 2 * 48 + 3 * 96)
    assert (
        ddp["reduced_bytes_per_step"] == adapters <= fsdp["reduced_bytes_per_step"] < 2 * adapters
    )
    assert fsdp["gathered_bytes_per_step"] > 4 * 32 * 49152
    assert fsdp["padding_share"] == 0 < ddp["padding_share"]
    invoke("report", tmp_path / "results", "--out", tmp_path / "report")

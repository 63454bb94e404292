"""A user's script against one of bench's own runners, on the same model and data."""

import json
import random

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.commands import bench
from tests.scripts.variants import written

pytestmark = pytest.mark.slow
WORDS = ["<pad>", "<end>", *"abcdefghijklmnopqrstuvwxyz"]


@pytest.fixture
def job(tmp_path):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    for each in (tokenizer, transformers.LlamaForCausalLM(config)):
        each.save_pretrained(tmp_path / "model")
    texts = (" ".join(random.choices(WORDS[2:], k=random.randint(5, 20))) for _ in range(400))
    (file := tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    settings = {"model": tmp_path / "model", "data.train": file, "data.eval": file}
    settings |= {"chat_template": "false", "global_batch": 16, "max_steps": 20, "weight_decay": 0}
    settings |= {"learning_rate": 1e-3, "schedule": "constant", "warmup_steps": 0, "max_length": 32}
    return ["--job=sft-smollm2", *(f"--set={key}={value}" for key, value in settings.items())]


@pytest.mark.thorough
def test_the_trainer_does_a_runners_work_unless_it_clips_otherwise(tmp_path, job):
    flaw = [('    save_strategy="no",', '    save_strategy="no", max_grad_norm=0.5,')]
    commands = (written(tmp_path, "beside_a_runner", *each) for each in (["same"], ["bad", flaw]))
    scripts = [word for each in commands for word in ("--script", f"{each} {tmp_path}")]
    done = bench("check", "--stack=ddp", *scripts, *job, "--json", code=1, cwd=tmp_path)
    same, bad = json.loads(done.stdout)["comparisons"]
    assert same["parity"] == "equivalent", same["differences"]
    assert same["probe_deviation"] < 1e-4
    assert [cause["kind"] for cause in bad["causes"]] == ["clipping"]

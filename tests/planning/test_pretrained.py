"""`pretrained=false` needs no weights, and the key's default changes nothing that is stored."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelInfo
from safetensors.numpy import load_file

from bench.checksums import content_key
from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.launch.environment import Environment
from bench.planning import assets, models
from bench.worker import initial_state

CONFIG = {"model_type": "bert", "hidden_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
CONFIG |= {"num_attention_heads": 2, "intermediate_size": 16, "initializer_range": 0.5}


def job(**settings):
    few = {"max_train_examples": 4, "max_eval_examples": 0}
    return read_job("smoke").updated(few | settings, "--set").checked()


def ask_in_this_process(environment, function, arguments):
    try:
        initial_state.save(*arguments)
    except OSError as error:
        raise BenchError(str(error)) from None


@pytest.fixture
def bare_model(tmp_path, monkeypatch):
    """A model's folder without weights, and an empty cache."""
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Environment, "ask", ask_in_this_process)
    (folder := tmp_path / "bare").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    (folder / "vocab.txt").write_text("\n".join(words))
    return folder


def test_the_default_leaves_the_released_digest_of_a_recipe_as_it_is():
    smoke = read_job("smoke").checked()
    assert content_key(smoke.recipe.values()) == "be31410f2bdd11c0"
    assert smoke.values()["pretrained"] is True
    assert job(pretrained="false").recipe.values()["pretrained"] is False


def test_a_folder_without_weights_gives_seeded_ones_only_when_asked(bare_model):
    state = assets.prepare(job(model=str(bare_model), pretrained=False)).state
    weights = load_file(state.folder / "model.safetensors")
    first = np.random.RandomState((0, 42)).normal(0, 0.5, (512, 8)).astype("float32")
    assert (weights["bert.embeddings.position_embeddings.weight"] == first).all()
    assert weights["bert.embeddings.LayerNorm.weight"].tolist() == [1] * 8
    with pytest.raises(BenchError, match="unless you set pretrained=false"):
        assets.prepare(job(model=str(bare_model)))


def test_a_hub_model_is_fetched_without_weights_and_then_serves_offline(bare_model, monkeypatch):
    def download(model, name, revision, local_dir):
        asked.append(name)
        local_dir.mkdir(exist_ok=True)
        shutil.copy(bare_model / name, local_dir)

    names = [*(file.name for file in bare_model.iterdir()), "model.safetensors"]
    info = ModelInfo(id="owner/model", sha="a", siblings=[{"rfilename": name} for name in names])
    asked, drawn = [], job(model="owner/model", pretrained=False)
    monkeypatch.setattr("huggingface_hub.model_info", lambda _: info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(BenchError, match="the configuration and tokenizer of owner/model"):
        assets.require_cached([drawn])
    assets.prepare(drawn)
    assert not [name for name in asked if name.endswith((".bin", ".safetensors"))]

    asked.clear()
    assert assets.missing([drawn]) == []
    assert models.read_config("owner/model") == CONFIG
    for file in models.tokenizer_files("owner/model"):
        shutil.copy(file, bare_model.parent)
    assert (bare_model.parent / "vocab.txt").exists()
    assert asked == []
    with pytest.raises(BenchError, match="the model owner/model"):
        assets.require_cached([job(model="owner/model")])

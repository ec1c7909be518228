"""GIT's weights in the form that they were published in."""

import copy
import json
from importlib import metadata

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file
from transformers import GitConfig, GitForCausalLM

from mams_patches import git
from mams_patches.errors import UserError
from mams_patches.git.settings import PRETRAINED
from mams_patches.models.text import FROM_CAPTIONS, write_vocabulary
from mams_patches.training.run import open_run
from support.commands import refusal
from support.data import CAPTIONS
from support.runs import weights_of

FRAMES = 6
VALUES = torch.arange(1.0, FRAMES * 8 + 1).view(FRAMES, 1, 1, 8)


def publish(folder, file="model.safetensors", values=VALUES):
    words = write_vocabulary(folder / "vocab.txt", FROM_CAPTIONS, CAPTIONS, 100)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision = {**shape, "image_size": 12, "patch_size": 6}
    config = GitConfig(vision_config=vision, vocab_size=words, num_image_with_embedding=len(values) or None, **shape)
    config.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    state = {name: each for name, each in GitForCausalLM(config).state_dict().items() if "temporal" not in name}
    state |= {f"git.img_temperal_embedding.{index}": each.clone() for index, each in enumerate(values)}
    state["git.embeddings.position_ids"] = torch.arange(config.max_position_embeddings)[None]
    (torch.save if file.endswith(".bin") else save_file)(state, folder / file)
    return folder


def embeddings(model):
    return torch.stack(list(model.git.img_temporal_embedding))


def trained_embeddings(run):
    return torch.stack([weights_of(run)[f"git.img_temporal_embedding.{index}"] for index in range(FRAMES)])


@pytest.fixture
def training(manifests, tmp_path):
    """One step that is too small to change a weight of 1 or more."""
    settings = ("--set=learning_rate=1e-12", "--set=workers=0", "--set=max_words=3", "--set=checkpoint=last")
    data = ("--data", manifests("videos"), "--out", tmp_path / "run")
    return ("train", *data, "--steps=1", "--set=batch_size=2", "--set=calibration_clips=2", *settings)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The default model, in the cache of a hub that is offline."""
    home = tmp_path / "hub" / f"models--{PRETRAINED.replace('/', '--')}"
    publish(home / "snapshots" / ("0" * 40))
    (home / "refs").mkdir()
    (home / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("as_file", [False, True])
def test_the_command_loads_the_exact_values(command, training, tmp_path, file, as_file):
    folder = publish(tmp_path / "git", file)
    command(*training, "--weights", folder / file if as_file else folder)
    assert torch.equal(trained_embeddings(open_run(tmp_path / "run")), VALUES)


def test_the_paper_recipe_loads_and_records_its_hub_model(command, training, cached, tmp_path):
    command(*training, "--size=paper")
    run = open_run(tmp_path / "run")
    assert run.weights == PRETRAINED
    assert torch.equal(trained_embeddings(run), VALUES)
    assert torch.equal(embeddings(git.attach(GitForCausalLM.from_pretrained(PRETRAINED))), VALUES)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_attach_loads_the_exact_values_and_save_keeps_them(tmp_path, file):
    model = GitForCausalLM.from_pretrained(publish(tmp_path / "git", file))
    assert torch.equal(embeddings(git.attach(copy.deepcopy(model))), VALUES)
    assert torch.equal(embeddings(git.attach(model.double())), VALUES.double())
    git.save(model, tmp_path / "saved")
    assert torch.equal(embeddings(git.load(tmp_path / "saved")), VALUES.double())


def test_attach_starts_an_image_model_at_zero_and_keeps_what_the_caller_set(tmp_path):
    model = GitForCausalLM.from_pretrained(publish(tmp_path, values=[]), num_image_with_embedding=2)
    first, second = model.git.img_temporal_embedding
    first.data.fill_(7)  # as raw memory may look; torch does not count this write
    torch.nn.init.ones_(second)
    assert embeddings(git.attach(model)).flatten().tolist() == [0] * 8 + [1] * 8


def test_weights_that_are_not_finite_are_refused(command, training, tmp_path):
    folder = publish(tmp_path / "git", values=VALUES / 0)
    assert "img_temporal_embedding.0" in refusal(command, *training, "--weights", folder)
    model = GitForCausalLM(GitConfig.from_pretrained(folder))
    torch.nn.init.constant_(model.output.bias, torch.nan)
    with pytest.raises(UserError, match=r"output.bias .* not finite"):
        git.attach(model)


def test_a_setting_is_honoured_or_refused_and_the_same_command_resumes(command, training, tmp_path):
    training = (*training, "--weights", publish(tmp_path / "git"), "--resume")
    for name, value in {"image_size": 32, "layers": 3, "from_scratch": "true"}.items():
        assert f"leave out --set {name}" in refusal(command, *training, f"--set={name}={value}")
    assert not (tmp_path / "run").exists()
    for _ in range(2):
        command(*training, "--set=image_size=12", "--set=patch_size=6", "--set=pixel_mean=0.1,0.2,0.3")
    settings = open_run(tmp_path / "run").settings
    assert (settings["pixel_mean"], settings["pixel_std"]) == ([0.1, 0.2, 0.3], [0.25] * 3)


def test_an_old_transformers_is_refused(command, training, tmp_path, monkeypatch):
    model, version = GitForCausalLM(GitConfig.from_pretrained(publish(tmp_path / "git"))), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "5.17.0" if name == "transformers" else version(name))
    assert "transformers 5.17.0 can give wrong captions" in refusal(command, *training, "--size=tiny")
    with pytest.raises(UserError, match=r"pip install 'transformers>=5\.27'"):
        git.attach(model)

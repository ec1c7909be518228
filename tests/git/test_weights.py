"""`--weights` with a transformers folder."""

import json

import pytest
import torch
from transformers import GitConfig, GitForCausalLM

from mams_patches.errors import UserError
from mams_patches.models.text import FROM_CAPTIONS, write_vocabulary
from mams_patches.training.run import open_run
from mams_tools.train.planning import Request
from mams_tools.train.training import train
from support.data import CAPTIONS
from support.runs import evaluate, weights_of


@pytest.mark.parametrize("frames", [None, 2, 6])
def test_training_starts_from_a_pretrained_folder(manifests, tmp_path, frames):
    folder = tmp_path / "pretrained"
    words = write_vocabulary(folder / "vocab.txt", FROM_CAPTIONS, CAPTIONS, 100)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision = {**shape, "image_size": 12, "patch_size": 6}
    model = GitForCausalLM(GitConfig(vision_config=vision, vocab_size=words, num_image_with_embedding=frames, **shape))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))

    settings = {"steps": 1, "learning_rate": 1e-12, "workers": 0, "max_words": 3}
    train(Request(tmp_path / "run", manifests("videos"), weights=str(folder), settings=settings))
    run = open_run(tmp_path / "run")
    assert (run.backbone, run.settings["image_size"], run.settings["pixel_std"]) == ("git", 12, [0.25] * 3)
    trained = weights_of(run)
    for name in ("output.weight", "mams.small.0.output.weight"):
        torch.testing.assert_close(trained[name], model.output.weight)
    folder.rename(tmp_path / "gone")
    assert evaluate(run, metrics=["cider"], tokenizer="python")["videos"] == 3


def test_another_kind_of_model_is_refused_before_a_run_is_made(manifests, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="is a bert model"):
        train(Request(tmp_path / "run", manifests("videos"), weights=str(tmp_path)))
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]

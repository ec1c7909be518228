"""The commands of upstream's README, read from the checkout and run there with only smaller sizes added."""

import json
import re
import shlex
import shutil
from string import Template

import pytest
import torch

from mams_patches.data.video import read_frames, write_video
from mams_patches.upstream.script import loaded_script
from swinbert import layout

SIZES = (
    *layout.SMALL_BERT,
    *layout.SMALL_INPUT,
    *layout.SMALL_SWIN,
    *("--max_num_frames=8", "--num_train_epochs=1", "--per_gpu_train_batch_size=2"),
)
KINETICS = "models/video_swin_transformer/swin_base_patch244_window877_kinetics600_22k.pth"


def readme_command(checkout, *headings):
    """The arguments of `python` in the first code block after the `headings`, and the variables that it sets."""
    text = (checkout / "README.md").read_text()
    for heading in headings:
        text = text.split(f"\n{heading}\n", 1)[1]
    block = text.split("```")[1]
    variables = dict(re.findall(r"^(\w+)='(.*)'$", block, re.MULTILINE))
    command = Template(block.split("python ", 1)[1]).substitute(variables)
    return shlex.split(command.replace("\\\n", " ")), variables


def write_yamls(checkout, command, clips):
    for flag, some in (("--train_yaml", clips[:8]), ("--val_yaml", clips[16:20])):
        if flag in command:
            layout.write_data_set(checkout / "datasets" / command[command.index(flag) + 1], some, stored_frames=8)


@pytest.fixture(scope="module")
def kinetics(checkout):
    """Random weights in the form of the published Video Swin checkpoint."""
    with loaded_script(checkout, layout.TRAINING_SCRIPT, [], main=False):
        from src.modeling.video_swin.swin_transformer import SwinTransformer3D

        shape = {"depths": [2, 1, 1, 1], "num_heads": [1, 2, 4, 8], "window_size": (2, 4, 4)}
        swin = SwinTransformer3D(patch_size=(2, 4, 4), embed_dim=4, patch_norm=True, **shape)
    state = swin.state_dict(prefix="backbone.") | {"cls_head.fc_cls.weight": torch.zeros(600, 32)}
    (checkout / KINETICS).parent.mkdir()
    torch.save({"meta": {"epoch": 30}, "state_dict": state}, checkout / KINETICS)
    yield state
    shutil.rmtree((checkout / KINETICS).parent)


@pytest.mark.parametrize(
    ("dataset", "method", "updates"),
    [
        ("MSVD", "mams", 8),
        pytest.param("MSRVTT", None, 2, marks=pytest.mark.slow),
        pytest.param("YouCook2", "mams-adaptive", 2, marks=pytest.mark.slow),
    ],
)
def test_training_and_evaluation(checkout, clips, kinetics, dataset, method, updates):
    command, _ = readme_command(checkout, "## Training", f"### {dataset}")
    write_yamls(checkout, command, clips)
    done = layout.run_python(checkout, *command, *SIZES, *([f"--mams-method={method}"] if method else []))
    assert "DeepSpeed ZeRO-0" in done.stderr
    assert "upstream ignores --zero_opt_stage" in done.stderr

    first = torch.load(checkout / "output/checkpoint-0-1/model.bin")
    name = "backbone.patch_embed.proj.weight"
    torch.testing.assert_close(first[f"swin.{name}"], kinetics[name], atol=1e-4, rtol=0)
    assert any(name.startswith("mams.small.") for name in first) == (method is not None)
    assert len(layout.predictions(checkout / f"output/checkpoint-1-{updates}")) == 4

    command, variables = readme_command(checkout, "## Evaluation", f"### {dataset}")
    best = checkout / variables["EVAL_DIR"]
    shutil.move(checkout / "output", best.parent)
    (best.parent / f"checkpoint-1-{updates}").rename(best)
    during_training = layout.predictions(best)
    for stale in best.glob("pred.*"):
        stale.unlink()
    write_yamls(checkout, command, clips)
    layout.run_python(checkout, *command, forked=True)  # The training showed that the script starts afresh.
    assert layout.predictions(best) == during_training
    (scores,) = best.glob("*.eval.json")
    assert {"Bleu_4", "ROUGE_L", "CIDEr"} <= json.loads(scores.read_text()).keys()

    if dataset == "MSVD":
        check_quick_demo(checkout, best, clips[0])


def check_quick_demo(checkout, best, clip):
    command, variables = readme_command(checkout, "## Quick Demo")
    shutil.copytree(best.parent, (checkout / variables["EVAL_DIR"]).parent)
    write_video(checkout / variables["VIDEO"], read_frames(clip.video, 12).pixels, 6)
    printed = re.search(r"Prediction: .*\n.*Conf: (.*)", layout.run_python(checkout, *command).stderr)
    assert 0 < float(printed[1]) <= 1

"""Patched SwinBERT against unpatched SwinBERT, each in a process of its own, from the same weights and seed."""

import functools
from dataclasses import replace

import pytest

from mams_patches.data.manifest import read_manifest
from mams_patches.swinbert.regression import record_script
from mams_patches.upstream.patching import apply_series
from mams_tools.regress.processes import record
from regression.comparing import assert_identical, assert_meaningful, largest_gap
from support.backbones import pristine_copy
from swinbert import layout

ALL_LARGE = ("--mams-method=mams", "--mams-epsilon=1", "--mams-within-weight=0", "--mams-cross-weight=0")
# Upstream reads the size of Video Swin from a file that --vidswin_size names.
SWIN_FILE = "src/modeling/video_swin/swin_micro_patch244_window877_kinetics400_22k.py"
SWIN = {"patch_size": (2, 4, 4), "embed_dim": 4, "depths": [2, 1, 1, 1], "num_heads": [1, 2, 4, 8]}


@pytest.fixture(scope="module")
def script(tmp_path_factory, manifests):
    """`script(checkout, *flags)`, from weights that unpatched SwinBERT trained until its captions differed."""
    folder = tmp_path_factory.mktemp("swinbert")
    clips = read_manifest(manifests("videos"))
    pristine_copy("swinbert", folder / "unpatched")
    apply_series("swinbert", pristine_copy("swinbert", folder / "patched"))
    for checkout in ("unpatched", "patched"):
        backbone = SWIN | {"window_size": (2, 4, 4), "patch_norm": True}
        (folder / checkout / SWIN_FILE).write_text(f"model = {{'backbone': {backbone}}}\n")
    val_clips = [replace(clip, captions=clip.captions[:1]) for clip in clips[16:]]
    common = [
        f"--train_yaml={layout.write_data_set(folder / 'data/train.yaml', clips[:16], stored_frames=8)}",
        f"--val_yaml={layout.write_data_set(folder / 'data/val.yaml', val_clips, stored_frames=8)}",
        f"--model_name_or_path={layout.write_bert(folder / 'bert', clips)}",
        *layout.SMALL_BERT,
        *layout.SMALL_INPUT,
        *("--vidswin_size=micro", "--max_num_frames=8", "--max_seq_length=12", "--max_seq_a_length=12"),
        *("--mask_prob=0.5", "--max_masked_tokens=6", "--learn_mask_enabled", "--loss_sparse_w=0.5"),
        *("--do_train", "--do_lower_case", "--backbone_coef_lr=1", "--restore_ratio=-1", "--device=cpu"),
        f"--output_dir={folder / 'out'}",
    ]

    def run(checkout, *flags):
        ours = ["--mams-swin-weights=none", "--use_checkpoint"] if checkout == "patched" else []
        return record(record_script, folder / checkout, [*common, *ours, *flags])

    run("unpatched", "--num_train_epochs=20", "--learning_rate=0.005", "--per_gpu_train_batch_size=8")
    start = (folder / "out/checkpoint-20-80").rename(folder / "start")
    training = [
        *(f"--pretrained_checkpoint={start}/", "--transfer_method=0", "--evaluate_during_training"),
        *("--num_train_epochs=1", "--learning_rate=0.0001", "--per_gpu_train_batch_size=4"),
        "--gradient_accumulation_steps=2",
    ]
    return functools.cache(lambda checkout, *flags: run(checkout, *training, *flags))


def test_off_is_bit_identical(script):
    baseline = script("unpatched")
    assert_meaningful(baseline)
    assert_identical(script("patched"), baseline)


def test_all_large_without_diversity_agrees(script):
    ours, baseline = script("patched", *ALL_LARGE), script("unpatched")
    assert any(name.startswith("mams.small.") for name in ours.gradients)
    assert baseline.gradients["learn_vid_att.weight"].any()
    assert largest_gap(ours, baseline) <= 1e-6
    assert ours.captions == baseline.captions


def test_on_differs(script):
    ours = script("patched", "--mams-method=mams", "--mams-small-layers=1")
    assert largest_gap(ours, script("unpatched")) > 1e-3
    assert any(gradient.any() for name, gradient in ours.gradients.items() if name.startswith("mams.small."))

"""Patched UniVL against unpatched UniVL, each in a process of its own, from the same weights and seed."""

import functools

import pytest

from mams_patches.data.manifest import read_manifest
from mams_patches.errors import TrainingError
from mams_patches.univl import assets, data
from mams_patches.univl.regression import record_script
from mams_patches.univl.settings import UniVLSettings, recipe
from mams_patches.upstream.patching import apply_series
from mams_tools.regress.processes import record
from regression.comparing import assert_identical, assert_meaningful, largest_gap
from support.backbones import micro, pristine_copy

ALL_LARGE = ("--mams-method=mams", "--mams-epsilon=1", "--mams-within-weight=0", "--mams-cross-weight=0")


@pytest.fixture(scope="module")
def script(tmp_path_factory, manifests):
    """`script(checkout, *flags)`, from weights that unpatched UniVL trained until its captions differed."""
    folder = tmp_path_factory.mktemp("univl")
    settings = UniVLSettings.parse(recipe("tiny", "baseline", None) | micro("univl").settings | {"feature_width": 12})
    clips = read_manifest(manifests("features"))[:16]
    assets.write_assets(settings, clips, folder)
    data.export_clips(folder, clips, settings, with_captions=True)
    pristine_copy("univl", folder / "unpatched")
    apply_series("univl", pristine_copy("univl", folder / "patched"))
    common = [
        *(f"--{part}_model={folder / part}" for part in assets.PARTS),
        *(
            f"--{part}_num_hidden_layers={2 if part == 'decoder' else 1}"
            for part in ("text", "visual", "cross", "decoder")
        ),
        *(f"--{split}_csv={folder / data.IDS}" for split in ("train", "val")),
        *(f"--data_path={folder / data.TEXTS}", f"--features_path={folder / data.FEATURES}"),
        *("--video_dim=12", "--max_frames=8", "--max_words=12", "--batch_size=4", "--coef_lr=1"),
        *("--num_thread_reader=0", "--stage_two", "--do_lower_case", f"--output_dir={folder / 'out'}"),
    ]

    def run(checkout, *flags):
        return record(record_script, folder / checkout, [*common, *flags])

    run("unpatched", "--do_train", "--epochs=12", "--lr=0.002")
    state = (folder / "out" / "pytorch_model.bin.11").rename(folder / "state.bin")
    return functools.cache(lambda checkout, *flags: run(checkout, f"--init_model={state}", *flags))


TRAIN = ("--do_train", "--epochs=2", "--lr=0.0001")


def test_off_is_bit_identical(script):
    baseline = script("unpatched", *TRAIN)
    assert_meaningful(baseline)
    assert_identical(script("patched", *TRAIN), baseline)


def test_all_large_without_diversity_agrees(script):
    ours, baseline = script("patched", *TRAIN, *ALL_LARGE), script("unpatched", *TRAIN)
    assert any(name.startswith("mams.small.") for name in ours.gradients)
    assert largest_gap(ours, baseline) <= 1e-6
    assert ours.captions == baseline.captions


def test_on_differs(script):
    ours = script("patched", *TRAIN, "--mams-method=mams", "--mams-small-layers=1")
    assert largest_gap(ours, script("unpatched", *TRAIN)) > 1e-3
    assert any(gradient.any() for name, gradient in ours.gradients.items() if name.startswith("mams.small."))


def test_evaluating_weights_without_mams_needs_the_flag(script):
    with pytest.raises(TrainingError, match=r"mams: \S+ has no MAMS weights.*--mams-from-baseline"):
        script("patched", "--do_eval", "--mams-method=mams")
    assert len(script("patched", "--do_eval", "--mams-method=mams", "--mams-from-baseline").captions) == 32


def test_a_single_epoch_ends_with_an_evaluation(script):
    assert len(script("patched", "--do_train", "--epochs=1", "--mams-method=mams-adaptive").captions) == 32

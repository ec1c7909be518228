"""Captioning with a model.bin that upstream's script saved."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import mams
from mams_core import MamsConfig
from mams_patches.data.video import Video
from mams_patches.errors import UserError
from mams_patches.models.weights import without_mams
from mams_patches.swinbert import data
from mams_patches.upstream.saved import sidecar_of
from mams_patches.upstream.script import loaded_script
from support.saved import alone, evaluated_captions, loaded_captions, source_of
from swinbert import layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid", "ignore:'pin_memory'")
METHOD = MamsConfig(small_frames=(2,), small_layers=1, small_share=0.3)
ALWAYS_SMALL = ("--mams-method=mams-glance", "--mams-small-frames=2", "--mams-coverage=-2")


@pytest.fixture(scope="module")
def script(checkout):
    def run(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in layout.WITHOUT_JAVA.items():
                patch.setenv(name, value)
            with loaded_script(checkout, layout.TRAINING_SCRIPT, arguments, main=True):
                pass

    return run


def small_model(folder):
    return (
        *(f"--train_yaml={folder / 'train.yaml'}", f"--model_name_or_path={folder / 'bert'}"),
        *(*layout.SMALL_BERT, *layout.SMALL_INPUT, *layout.SMALL_SWIN, "--mams-swin-weights=none"),
        *("--max_num_frames=6", "--max_seq_length=12", "--max_seq_a_length=12", "--learn_mask_enabled", "--drop_out=0"),
        *("--do_train", "--per_gpu_train_batch_size=8", "--learning_rate=0.01"),
        *("--mask_prob=0.6", "--num_beams=2", "--do_lower_case"),
    )


@pytest.fixture(scope="module")
def saved(script, clips, tmp_path_factory):
    """Trained with MAMS until its captions differ, and evaluated by the script."""
    folder = tmp_path_factory.mktemp("saved")
    layout.write_data_set(folder / "train.yaml", clips[:4], stored_frames=6)
    layout.write_bert(folder / "bert", clips)
    script(
        *(*small_model(folder), "--num_train_epochs=25", f"--output_dir={folder / 'out'}"),
        *("--mams-method=mams", "--mams-small-frames=2", "--mams-small-layers=1", "--mams-small-share=0.3"),
    )
    val = layout.write_data_set(folder / "val.yaml", clips[16:20])
    script("--do_eval", f"--val_yaml={val}", f"--eval_model_dir={folder / 'out/checkpoint-25-25'}")
    return folder / "out/checkpoint-25-25/model.bin"


def scripts_captions(checkpoint):
    return [best["caption"] for (best,) in layout.predictions(checkpoint.parent)]


def as_released(saved, folder):
    copy = shutil.copytree(saved.parents[1], folder / "out", ignore=shutil.ignore_patterns("checkpoint-*"))
    return shutil.copytree(saved.parent, copy / "best", ignore=shutil.ignore_patterns("*.mams.json")) / saved.name


def test_the_captions_are_the_scripts(saved, checkout, clips, command, tmp_path):
    expected, files = scripts_captions(saved), [clip.video for clip in clips[16:20]]
    assert len(set(expected)) > 1
    assert loaded_captions(alone(saved, tmp_path, with_sidecar=True), checkout, files) == expected
    assert (
        evaluated_captions(command, as_released(saved, tmp_path).parent, checkout, clips[16:20], tmp_path) == expected
    )


def test_a_baselines_captions_are_the_scripts(saved, script, checkout, clips, command, tmp_path):
    copy = as_released(saved, tmp_path)
    torch.save(without_mams(torch.load(copy)), copy)
    record = copy.parents[1] / "log/args.json"
    method = ("mams_method", "mams_small")
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if not k.startswith(method)}))
    script("--do_eval", f"--val_yaml={saved.parents[2] / 'val.yaml'}", f"--eval_model_dir={copy.parent}")
    printed = command("caption", "--model", copy, "--checkout", checkout, "--json", *(c.video for c in clips[16:20]))
    assert [row["caption"] for row in json.loads(printed)["captions"]] == scripts_captions(copy)
    with pytest.raises(UserError, match="epsilon is a setting of MAMS"):
        source_of(copy, checkout, epsilon=0.1)


def test_the_script_trains_and_evaluates_with_the_glance(saved, script, checkout, clips, tmp_path):
    folder, checkpoint = saved.parents[2], tmp_path / "checkpoint-1-1"
    script(*small_model(folder), "--num_train_epochs=1", f"--output_dir={tmp_path}", *ALWAYS_SMALL)
    script("--do_eval", f"--val_yaml={folder / 'val.yaml'}", f"--eval_model_dir={checkpoint}")
    found = mams.load(checkpoint / "model.bin", checkout=checkout).caption([clip.video for clip in clips[16:20]])
    assert [(each.module, len(each.frames)) for each in found] == [("small", 2)] * 4
    assert [each.text for each in found] == scripts_captions(checkpoint / "model.bin")


def test_the_frames_are_the_scripts(saved, checkout, clips):
    theirs, _ = data.extract_frames(str(clips[0].video), 3, 6, False, "uniform", False, None, None)
    assert torch.equal(data.channels_first(source_of(saved, checkout).pictures(clips[0])), theirs)


def test_a_segment_reads_no_frame_of_the_next(saved, checkout, clips):
    shown, source = Video(clips[0].video).frame_times, source_of(saved, checkout)
    with source.open() as captioner:
        times = captioner.times(replace(clips[0], start=round(shown[2], 3), end=round(shown[8], 3)))
    assert times.tolist() == pytest.approx(shown[2:8])


def test_what_cannot_be_known_is_asked_for_or_announced(saved, checkout, tmp_path, caplog):
    assert source_of(saved, checkout).config == source_of(as_released(saved, tmp_path), checkout).config == METHOD
    assert "nothing records" not in caplog.text
    copy, given = alone(saved, tmp_path), {"resolution": 32}
    for name, value in {"heads": 2, "vocabulary": str(saved.parents[2] / "bert")}.items():
        with pytest.raises(UserError, match=f"add --set {name}=VALUE"):
            source_of(copy, checkout, **given)
        given[name] = value
    source = source_of(copy, checkout, **given)
    assert source.config == METHOD.updated(small_share=0.5)
    assert "beams=1, small_share=0.5" in caplog.text
    assert (source.run.settings["frames"], source.run.settings["swin_window"]) == (6, [2, 4, 4])
    assert source_of(copy, checkout, **given, small_share=0.3).config == METHOD

    torch.save(torch.load(copy) | {"mams.recent._extra_state": torch.empty(0, 1)}, copy)
    with pytest.raises(UserError, match="add --set epsilon=VALUE"):
        source_of(copy, checkout, **given)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"width": 64}, "have width=32, not 64"), ({"epochs": 2}, "setting of training"), ({"beam": 2}, "mean beams")],
)
def test_a_setting_that_cannot_hold_is_refused(saved, checkout, settings, message):
    with pytest.raises(UserError, match=message):
        source_of(saved, checkout, **settings)


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "newer release"), ('{"format": 1}', "is damaged")])
def test_a_bad_sidecar_is_named(saved, checkout, tmp_path, text, message):
    sidecar_of(copy := alone(saved, tmp_path)).write_text(text)
    with pytest.raises(UserError, match=message):
        source_of(copy, checkout)

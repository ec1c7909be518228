"""A signal saves the run before any calibration or validation, and costs it nothing."""

import shutil
import signal

import pytest

import mams
from mams_patches.data.manifest import read_manifest
from mams_patches.errors import UserError
from mams_patches.git.captioner import GitCaptioner
from mams_patches.hooks import Hooks
from mams_patches.models.options import Routing
from mams_patches.training.checkpoints import list_checkpoints
from mams_patches.training.run import open_run
from mams_patches.training.run_trainer import RunTrainer
from support import backbones
from support.runs import assert_same_weights, evaluate, train, weights_of

MICRO = backbones.micro("git")
# Four steps an epoch, then eight batches of calibration and two of validation, which draws noise.
SETTINGS = {"epochs": 2, "checkpoint": "best", "eval_batch_size": 2, "inference_selection": "gumbel"}
SCORING = {"metrics": ["cider"], "tokenizer": "python"}


@pytest.fixture(scope="module")
def whole(manifests, tmp_path_factory):
    return train(MICRO, manifests("videos"), tmp_path_factory.mktemp("whole") / "run", **SETTINGS)


def stopped(manifest, out, at):
    """`at` is the step or the inference batch during which SIGTERM comes. Returns what ran after it."""
    events = []

    def noting(kind):
        def note(original, *arguments):
            events.append((kind, 1 + sum(each == kind for each, _ in events)))
            if events[-1] == at:
                signal.raise_signal(signal.SIGTERM)
            return original(*arguments)

        return note

    with Hooks() as hooks, pytest.raises(SystemExit, match="143"):
        hooks.wrap(RunTrainer, "_note_step", noting("step"))
        hooks.wrap(GitCaptioner, "encode", noting("batch"))
        train(MICRO, manifest, out, **SETTINGS)
    return events[events.index(at) + 1 :]


@pytest.mark.parametrize(
    ("at", "step"), [(("step", 3), 3), (("step", 4), 4), (("batch", 2), 4), (("batch", 9), 4), (("step", 8), 8)]
)
def test_a_stop_saves_at_once_and_resumes_to_the_same_run(whole, manifests, tmp_path, at, step):
    assert stopped(manifests("videos"), tmp_path / "run", at) == []
    run = open_run(tmp_path / "run")
    assert list_checkpoints(run)[-1].step == step
    train(MICRO, manifests("videos"), run.folder, resume=True)
    ours, expected = ([(each.step, each.val_score, each.final) for each in list_checkpoints(r)] for r in (run, whole))
    assert ours == expected
    assert_same_weights(weights_of(run), weights_of(whole))
    assert not list(run.checkpoints.rglob("rank-*.pt"))


def test_a_stopped_run_calibrates_when_it_captions_or_says_why_it_cannot(manifests, tmp_path):
    data = shutil.copytree(manifests("videos").parent, tmp_path / "data")
    stopped(data / "manifest.jsonl", tmp_path / "run", ("step", 3))
    run = open_run(tmp_path / "run")
    assert 0 < evaluate(run, "train", **SCORING)["small_share"] < 1
    videos = [clip.video for clip in read_manifest(data / "manifest.jsonl")[:16]]
    assert {each.module for each in mams.load(run.folder).caption(videos)} == {"small", "large"}
    shutil.rmtree(data)
    with pytest.raises(UserError, match=r"stopped before it calibrated.*--resume.*--module"):
        evaluate(run, manifest=manifests("videos"), **SCORING)
    assert evaluate(run, manifest=manifests("videos"), routing=Routing("large"), **SCORING)["videos"] == 3

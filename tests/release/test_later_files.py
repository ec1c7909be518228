"""What 07df5d4 stored, in the formats that release 0.1 did not have, still opens and gives what it gave then."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from release import programs
from release.interface import mams
from release.recorded import LATER_CAPTIONS, assert_holds
from support.backbones import checkout_or_skip

pytestmark = pytest.mark.usefixtures("stored_later")


def trained_weights(folder):
    files = (load_file(Path(folder, name)) for name in ("adapter_model.safetensors", "mams.safetensors"))
    return torch.cat([each.flatten() for file in files for name, each in sorted(file.items()) if "_extra" not in name])


@pytest.mark.parametrize("name", ["runs/smolvlm", "runs/from-hub", "runs/git", "runs/univl", "export", "script"])
def test_a_model_captions_and_scores_as_it_did(name):
    if name in ("runs/univl", "script"):
        checkout_or_skip("univl")
    if name == "export":  # It carries both.
        shutil.rmtree("base")
        shutil.rmtree("dino")
    for line, printed in LATER_CAPTIONS[name].items():
        assert_holds(mams(line), printed, line)


@pytest.mark.parametrize("name", ["runs/smolvlm", "export"])
def test_a_model_can_be_exported(name):
    mams(f"export {name} --out again")
    ((line, printed),) = LATER_CAPTIONS["export"].items()
    assert_holds(mams(line.replace("export", "again")), printed)


def test_a_run_that_starts_from_one_without_a_revision_records_it():
    mams("train --weights runs/from-hub --method mams-glance --data data/videos.jsonl --steps 1 --out further")
    assert json.loads(Path("further/assets/base_model.json").read_text())["revision"] == "0" * 40


@pytest.mark.parametrize("folder", ["smolvlm-model", "trainer/checkpoint-2"])
def test_a_saved_folder_generates_as_it_did(folder):
    assert_holds(programs.results_of(folder), LATER_CAPTIONS[folder])


def test_a_trainer_resumes_to_the_weights_of_the_unbroken_run():
    stopped, finished = trained_weights("trainer/checkpoint-2"), trained_weights("trainer/checkpoint-4")
    shutil.rmtree("trainer/checkpoint-4")
    programs.lora_trainer().train(resume_from_checkpoint=True)
    assert (trained_weights("trainer/checkpoint-4") - finished).norm() < 0.02 * (stopped - finished).norm()


def test_a_manifest_is_written_again_and_what_it_held_is_kept_if_that_differs():
    manifest, prepare = Path("data/videos.jsonl"), "prepare custom --annotations data/captions.json --videos data/clips"
    before = manifest.read_text()
    mams(f"{prepare} --out {manifest}")
    assert manifest.read_text() == before and not list(Path("data").glob("*.bak"))

    manifest = Path("data/features.jsonl")
    manifest.write_text(corrected := manifest.read_text().replace("frog", "toad"))
    mams(f"{prepare} --out {manifest}")
    assert (manifest.read_text(), Path("data/features.jsonl.1.bak").read_text()) == (before, corrected)

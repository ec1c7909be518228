"""What the release stored still opens, and gives what it gave then."""

import json
import shutil
import subprocess
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mams_patches import git
from release.interface import UPSTREAMS, mams
from release.recorded import CAPTIONS, INTERFACE, assert_holds
from support.backbones import checkout_or_skip, pristine_copy


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def weights(run):
    (file,) = run.glob("checkpoints/*/model.safetensors")
    tensors = sorted(load_file(file).items())
    return torch.cat([tensor.flatten() for name, tensor in tensors if not name.endswith("_extra_state")])


@pytest.mark.parametrize("name", ["git", *UPSTREAMS])
def test_a_finished_run_captions_and_scores_as_it_did(stored, name):
    if name in UPSTREAMS:
        checkout_or_skip(name)
    run = stored / "runs" / name
    before, predictions = contents(run), rows(run / "predictions" / "test.jsonl")
    assert mams(f"train --resume --out runs/{name}")["steps"] == 120
    assert contents(run) == before

    (run / "predictions" / "test.jsonl").unlink()
    for line, printed in CAPTIONS[name].items():
        assert_holds(mams(line), printed, line)
    assert_holds(rows(run / "predictions" / "test.jsonl"), predictions)


def test_an_unfinished_run_captions_and_resumes_to_the_finished_one(stored):
    ((line, printed),) = CAPTIONS["unfinished"].items()
    assert_holds(mams(line), printed)

    finished, stopped = weights(stored / "runs" / "git"), weights(stored / "runs" / "unfinished")
    assert mams("train --resume --out runs/unfinished")["steps"] == 120
    resumed = weights(stored / "runs" / "unfinished")
    assert (resumed - finished).norm() < 0.02 * (stopped - finished).norm()
    assert_holds(mams(line), CAPTIONS["git"][line.replace("unfinished", "git")])


def test_predictions_score_as_they_did(stored):
    ((line, printed),) = CAPTIONS["predictions"].items()
    assert_holds(mams(line), printed)


def test_a_git_model_folder_generates_as_it_did(stored):
    videos = torch.from_numpy(np.load("git-videos.npy"))
    ids, routes = git.load("git-model").generate(videos, max_new_tokens=5, return_routes=True)
    assert_holds({"ids": ids.tolist(), "routes": [asdict(route) for route in routes]}, CAPTIONS["git-model"])


def test_a_reproduce_folder_is_reported_without_training(stored):
    runs = stored / "reproduce" / "runs"
    (report,) = runs.parent.glob("report*.json")
    before, tables = contents(runs), json.loads(report.read_bytes())["tables"]
    planned = mams(f"{INTERFACE['reproduce']} --dry-run")
    assert {run["name"]: run["status"] for run in planned["runs"]} == {run.name: "done" for run in runs.iterdir()}

    report.unlink()
    mams(INTERFACE["reproduce"])
    assert contents(runs) == before
    for number, table in json.loads(report.read_bytes())["tables"].items():
        old = tables.pop(number)["rows"]
        assert_holds(table["rows"], [{key: row[key] for key in ("runs", "cells")} for row in old], number)
    assert tables == {}


@pytest.mark.parametrize("name", UPSTREAMS)
def test_a_checkout_that_the_release_patched_trains_and_reverts(stored, name):
    checkout, series = pristine_copy(name, stored / "checkout"), stored / "patched" / name
    pristine = contents(checkout)
    subprocess.run(["git", "init", "--quiet", checkout], check=True)  # Else git would look for one further up.
    apply = ["git", "-c", "core.autocrlf=false", "apply", "--unidiff-zero", *sorted(series.glob("*.patch"))]
    subprocess.run(apply, cwd=checkout, check=True)
    shutil.rmtree(checkout / ".git")
    shutil.copy(series / ".mams-patches.json", checkout)
    state = mams(f"patch-status {name} --checkout checkout")["state"]
    assert state == "patched", "`mams train` would upgrade a copy; this test must now start the old script by itself"

    data = "data/features.jsonl" if name == "univl" else "data/videos.jsonl"
    start = f"--weights runs/{name} --data {data} --steps 2 --set batch_size=8"
    trained = mams(f"train {start} --checkout checkout --out further")
    assert (trained["backbone"], trained["steps"]) == (name, 2)
    old, new = weights(stored / "runs" / name), weights(stored / "further")
    assert 0 < (new - old).norm() < 0.2 * old.norm()

    mams(f"revert-patches {name} --checkout checkout")
    assert contents(checkout) == pristine
    assert not (checkout / ".mams-patches.json").exists()

"""`mams export`. tests/all_backbones checks each backbone's captions."""

import json
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard, constants

import mams
from mams_patches.data.manifest import read_manifest
from mams_patches.errors import UserError
from mams_tools.export.folder import export
from support import runs


@pytest.fixture(scope="module")
def run(learnt_run):
    return learnt_run("git")


def test_the_card_gives_the_run_s_own_scores(run, command, tmp_path):
    result = runs.evaluate(run, metrics=["rouge_l"], tokenizer="python")
    printed = json.loads(command("export", run.folder, "--out", tmp_path / "out", "--json"))
    assert printed["folder"] == str(tmp_path / "out")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("mams", "video-text-to-text")
    assert f"| test | 3 | - | - | {result['rouge_l']:.1f} | - |" in card.text
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "README.md",
        "assets",
        "checkpoints",
        "config.json",
        "run.json",
    }


def test_it_lists_its_files_takes_no_notes_and_names_a_vocabulary_of_the_user_s(run, command, tmp_path):
    copy = replace(run, folder=shutil.copytree(run.folder, tmp_path / "run"))
    (copy.assets / "notes.json").write_text('{"key": "secret"}')
    copy.with_checksums().save()  # as in a run that inherits its assets
    _, *files, warning = command("export", copy.folder, "--out", out := tmp_path / "out").splitlines()
    assert {out / name.strip() for name in files} == {path for path in out.rglob("*") if path.is_file()}
    assert {path.name for path in (out / "assets").iterdir()} == {"config.json", "spelling.json", "vocab.txt"}
    assert "training captions are in assets/spelling.json and assets/vocab.txt" in warning


def test_a_name_on_the_hub_works_as_the_folder_does(run, manifests, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--captioner", "0" * 40
    export(run, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    video = read_manifest(manifests("videos"))[0].video
    assert mams.load("someone/captioner").caption(video) == mams.load(run.folder).caption(video)


def test_evaluating_an_export_needs_data_and_leaves_it_as_it_is(run, command, manifests, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(run, out := tmp_path / "out")
    with pytest.raises(UserError, match="give a manifest with --data"):
        command("evaluate", out)
    command("evaluate", out, "--data", manifests("videos"), "--metrics", "rouge_l", "--tokenizer", "python")
    assert (tmp_path / "runs" / "out" / "metrics").is_dir()
    assert not (out / "metrics").exists()


def test_nothing_is_overwritten_and_an_unfinished_run_is_refused(run, tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(UserError, match="never overwritten"):
        export(run, tmp_path)
    with pytest.raises(UserError, match="among the run's own files"):
        export(run, run.assets / "out")
    shutil.copytree(run.folder, tmp_path / "unfinished", ignore=shutil.ignore_patterns("step-*"))
    with pytest.raises(UserError, match="has not finished"):
        export(replace(run, folder=tmp_path / "unfinished"), tmp_path / "out")

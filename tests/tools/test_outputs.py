"""No command replaces a file that it did not write, and each can write its own again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mams_patches.hooks import Hooks
from mams_tools.evaluate import evaluation
from mams_tools.prepare import pipeline
from release.interface import write_clip_archive
from release.recorded import FOLDER
from support.commands import refusal

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
PREPARE = "prepare custom --annotations data/captions.json --videos data/clips --out"
EXPLAIN = "explain runs/git data/clips/test-08.mkv --segments 1 --out"
EVALUATE = "evaluate runs/git --metrics rouge_l --tokenizer python"
WRITERS = {"m.jsonl": f"{PREPARE} m.jsonl", "page.html": f"{EXPLAIN} page.html"}
CAPTION = '{"id": "a.avi", "caption": "A week of work."}\n'


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    for name in ("data", "runs/git"):
        shutil.copytree(FOLDER / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def assert_refused_at_once(command, line, file, cause):
    before = Path(file).read_bytes()
    with Hooks() as hooks:
        hooks.replace(pipeline, "_read_annotations", None)
        hooks.replace(evaluation, "run_on_ranks", None)
        message = refusal(command, *line.split())
    assert Path(file).name in message and cause in message
    assert Path(file).read_bytes() == before


@pytest.mark.parametrize(
    ("line", "file", "text"),
    [
        (WRITERS["m.jsonl"], "m.jsonl", CAPTION),
        (WRITERS["m.jsonl"], "m.jsonl", '{"id":"a", "captions":["typed by hand"]}\n'),
        (WRITERS["m.jsonl"], "m.jsonl", "[1]\n"),
        (f"{PREPARE} notes.txt", "notes.txt", "café"),
        (WRITERS["page.html"], "page.html", "<title>My page on MAMS: notes</title>"),
        (WRITERS["page.html"], "page.html", "<title>MAMS: reproduction report</title>"),
        ("convert-clip clip.tar", "clip.safetensors", "not even weights"),
    ],
)
def test_another_file_is_kept(command, line, file, text):
    Path("clip.tar").touch()
    Path(file).write_text(text, encoding="utf-8")
    assert_refused_at_once(command, line, file, "that mams wrote")


@pytest.mark.parametrize("file", WRITERS)
def test_an_own_file_is_replaced_until_the_user_changes_it(command, file):
    command(*WRITERS[file].split())
    rows = json.loads(Path("data/captions.json").read_text())
    Path("data/captions.json").write_text(json.dumps(rows[1:]))
    command(*WRITERS[file].split())
    assert list(Path().glob("*.bak")) == []

    Path(file).write_text(Path(file).read_text().replace("ball", "balloon"))
    assert_refused_at_once(command, WRITERS[file], file, "was changed after")
    Path(file).unlink()
    command(*WRITERS[file].split())
    assert "balloon" not in Path(file).read_text()


def test_evaluate_keeps_corrected_captions_and_other_files(command):
    predictions = Path("runs/git/predictions/test.jsonl")
    predictions.write_text(CAPTION)
    command(*EVALUATE.split())
    assert predictions.with_name("test.jsonl.1.bak").read_text() == CAPTION != predictions.read_text()

    line = f"{EVALUATE} --out results"
    assert command(*line.split()) == command(*line.split())
    (scores,), (predictions,) = Path("results").glob("metrics/*.json"), Path("results").glob("predictions/*.jsonl")
    scores.write_text('{"accuracy": 1}')
    assert_refused_at_once(command, line, scores, "that mams wrote")
    predictions.write_text(CAPTION)
    assert_refused_at_once(command, line, predictions, "was changed after")


def test_convert_clip_replaces_only_a_conversion(command):
    write_clip_archive("clip.tar")
    assert command("convert-clip", "clip.tar") == command("convert-clip", "clip.tar")
    save_file({"visual.positional_embedding": torch.ones(1)}, "clip.safetensors")
    assert_refused_at_once(command, "convert-clip clip.tar", "clip.safetensors", "that mams wrote")


def test_reproduce_keeps_a_report_in_a_folder_that_it_has_not_marked(command):
    Path("runs/swinbert-msvd-baseline-seed0-f312b92004b4").mkdir()
    Path("report.md").write_text("mine")
    line = "reproduce --table 1 --backbone swinbert --dataset msvd --size tiny --report-only --out ."
    assert "was not made by `mams reproduce`" in refusal(command, *line.split())

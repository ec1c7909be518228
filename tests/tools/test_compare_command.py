"""`mams compare`."""

import json
import shutil
from dataclasses import replace

import pytest

from mams_patches.data.manifest import read_manifest, write_manifest
from support import backbones
from support.commands import refusal
from support.runs import train

MICRO = backbones.micro("git")
SCORING = ("--metrics=cider,rouge_l", "--tokenizer=python")


@pytest.fixture(scope="module")
def trained(manifests, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    train(MICRO, manifests("videos"), folder / "poor", "baseline", steps=1)
    train(MICRO, manifests("videos"), folder / "good", "mams", steps=24, batch_size=4, learning_rate=0.01)
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return [shutil.copytree(trained / name, tmp_path / name) for name in ("poor", "good")]


@pytest.fixture
def compare(command):
    return lambda *arguments: json.loads(command("compare", *arguments, *SCORING, "--json"))["runs"]


def test_each_run_is_paired_with_the_first_as_score_pairs_them(command, compare, runs, manifests):
    first, second, itself = compare(*runs, runs[0])
    poor, good = (run / "predictions" / "test.jsonl" for run in runs)
    scored = json.loads(
        command("score", good, "--against", poor, "--references", manifests("videos"), *SCORING, "--json")
    )
    assert second["differences"] == scored["differences"] and second["differences"]["rouge_l"]["value"] > 0
    assert (first["rouge_l"], second["rouge_l"]) == (scored["against"]["rouge_l"], scored["rouge_l"])
    assert (first["differences"], itself["differences"]["rouge_l"]) == (None, {"value": 0, "low": 0, "high": 0})
    assert "{value:+.2f} [{low:+.2f}, {high:+.2f}]".format_map(scored["differences"]["rouge_l"]) in command(
        "compare", *runs, *SCORING
    )


@pytest.mark.parametrize("fault", ["another step", "edited", "cut short"])
def test_stored_captions_are_used_only_while_they_are_current(compare, runs, fault):
    made = compare(*runs)
    assert [row["reused"] for row in made] == [False, False]
    metrics, predictions = runs[1] / "metrics" / "test.json", runs[1] / "predictions" / "test.jsonl"
    if fault == "another step":
        metrics.write_text(json.dumps(json.loads(metrics.read_text()) | {"step": 3}))
    else:
        text = predictions.read_text()
        predictions.write_text(text[:-9] if fault == "cut short" else text.replace('"caption": "', '"caption": "a '))
    assert compare(*runs) == [made[0] | {"reused": True}, made[1]]


def test_runs_on_other_clips_need_one_manifest(command, compare, runs, manifests, tmp_path):
    *kept, last = read_manifest(manifests("videos"))
    write_manifest(other := tmp_path / "other.jsonl", [*kept, replace(last, captions=("something else",))])
    third = train(MICRO, other, tmp_path / "third", steps=1).folder
    assert f"differ in 1 test clips ({last.id})" in refusal(command, "compare", runs[0], third)
    assert len(compare(runs[0], third, "--data", other)) == 2
    assert not (runs[0] / "metrics" / "test.json").exists()


def test_mistakes(command, runs, tmp_path):
    assert "two runs or more" in refusal(command, "compare", runs[0])
    assert "not a run" in refusal(command, "compare", runs[0], tmp_path)
    assert "speed" in refusal(command, "compare", *runs, "--metrics=speed")

"""Another rule and selection on a trained run, and the experiment that crosses them, on the small random SmolVLM."""

import importlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mams
from mams.trained import RunModel
from mams_patches.data.manifest import read_manifest, write_manifest
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.options import Routing
from mams_patches.smolvlm.adapter import SmolVlmAdapter
from mams_tools.evaluate.evaluation import predict_clips
from mams_tools.explain.page import write_page
from mams_tools.explain.pictures import Outcomes, tradeoff
from support import runs
from support.backbones import Micro
from support.commands import Page, refusal

SETTINGS = {"glance": "thumbnail", "prompt": "?", "precision": "fp32", "encoder_precision": "fp32", "beams": 1}
MICRO = Micro("smolvlm", "videos", SETTINGS | {"eval_batch_size": 2, "max_tokens": 6}, {})


@pytest.fixture(scope="module")
def crossed():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "tuning")
        yield importlib.import_module("crossed")
    for name in ("crossed", "crossed_report", "report", "run"):
        del sys.modules[name]


@pytest.fixture
def report(crossed):
    return crossed.crossed_report


@pytest.fixture(scope="module")
def run(folder, manifest, tmp_path_factory):
    work, clips = tmp_path_factory.mktemp("crossed"), read_manifest(manifest)
    write_manifest(work / "m.jsonl", [*clips, *(replace(clip, id=f"{clip.id}2", split="train") for clip in clips)])
    return runs.train(MICRO, work / "m.jsonl", work / "run", "mams", str(folder))


def test_the_commands_take_another_rule_and_selection(command, run, videos, tmp_path):
    def evaluated(*options):
        result = json.loads(
            command("evaluate", run.folder, "--metrics=rouge_l", "--tokenizer=python", "--json", *options)
        )
        file = Path(result["predictions"])
        return file.name, [json.loads(line) for line in file.read_text().splitlines()]

    (_, usual), (name, rows) = evaluated(), evaluated("--rule=reversed", "--selection=even")
    assert name == "test-rule=reversed-selection=even.jsonl"
    assert [row["module"] == "small" for row in rows] == [row["module"] == "large" for row in usual]
    assert [row["frames"] for row in rows if row["module"] == "small"] == [[1, 3]] * 2

    caption = ("caption", run.folder, *videos.values(), "--out", tmp_path / "captions.jsonl", "--json")
    printed = json.loads(command(*caption, "--rule=reversed", "--selection=even"))["captions"]
    assert sorted(row["caption"] for row in printed) == sorted(row["caption"] for row in rows)
    assert len(json.loads(command(*caption))["other_options"]) == 4


def test_another_rule_keeps_the_runs_own_share(run):
    model = RunModel(replace(run, mams=run.mams.updated(inference_share=0.25, random_frames=True)))
    config = model.routed(Routing(rule="reversed", selection="top"))
    assert (config.inference_share, config.rule, config.random_frames) == (0.25, "reversed", False)


def test_the_explanation_of_a_reversed_run_reads_its_scores_the_other_way(run, manifest, tmp_path):
    model, clips = RunModel(replace(run, mams=run.mams.updated(rule="reversed"))), read_manifest(manifest)
    write_page(model, tmp_path / "page.html", clips, [])
    text = " ".join(Page(tmp_path / "page.html").text.split())
    assert "is below the threshold" in text and (text.count("< threshold"), text.count("≥ threshold")) == (2, 2)

    routed, small, large = predict_clips(model, clips, [Routing(), Routing("small"), Routing("large")])
    for rows in (routed, small):  # Only the videos that go small get a good caption.
        for row, route, clip in zip(rows, routed, clips, strict=True):
            row["caption"] = clip.captions[0] if route["module"] == "small" else ""
    curve = tradeoff(Outcomes(routed, small, [row | {"caption": ""} for row in large]), clips, False, direction=-1)
    assert curve.ciders[2] == pytest.approx(curve.own_cider) and curve.own_cider > 0


def test_a_model_without_eq_3_refuses_them(command, folder, run, videos):
    assert "leave out --rule" in refusal(command, "caption", videos["two"], "--model", folder, "--rule=reversed")
    glancing = RunModel(replace(run, mams=run.mams.updated(router="glance")))
    for option in ({"rule": "reversed"}, {"selection": "even"}):
        with pytest.raises(UserError, match=f"leave out --{next(iter(option))}"):
            glancing.caption(videos["two"], **option)
    with pytest.raises(UserError, match="rule must be paper or reversed"):
        mams.load(run.folder).caption(videos["two"], rule="backwards")


def test_a_stopped_experiment_goes_on_and_its_mixes_are_the_real_routings(crossed, report, run, manifest, tmp_path):
    clips, written = read_manifest(manifest), []

    def counted(original, adapter, generator, batch):
        if len(written) == 4 and stops:
            raise KeyboardInterrupt
        written.extend(batch.slots.tolist())
        return original(adapter, generator, batch)

    with Hooks() as hooks:
        hooks.wrap(SmolVlmAdapter, "generate", counted)
        stops = True
        with pytest.raises(KeyboardInterrupt):
            crossed.captioned(run.folder, clips, tmp_path / "captions.json")
        for method in report.METHODS:
            shutil.copy(tmp_path / "captions.json", report.captions_file(tmp_path, clips, method, 0))
        with pytest.raises(UserError, match="lacks captions of these 4 clips"):
            report.rows_on(clips, tmp_path, [0])
        stops = False
        entries = crossed.captioned(run.folder, clips, tmp_path / "captions.json")
    assert len(written) == sum(len(set(entry["reads"].values())) for entry in entries.values())

    cells = [(rule, selection) for rule in report.RULES for selection in report.SELECTIONS]
    real = predict_clips(RunModel(run), clips, [Routing(rule=rule, selection=selection) for rule, selection in cells])
    for (rule, selection), rows in zip(cells, real, strict=True):
        for row in rows:
            way = selection if entries[row["id"]]["modules"][rule] == "small" else "large"
            assert report.captions_by(entries, way)[row["id"]] == row["caption"]
    assert len({tuple(row["caption"] for row in rows) for rows in real}) > 2


@pytest.mark.parametrize(
    ("harm", "verdict"),
    [
        ("paper", "Eq. 3 points the wrong way. `reversed-even` wins."),
        ("reversed", "Eq. 3 is not shown to point the wrong way. No variant wins."),
        (None, "Eq. 3 is not shown to point the wrong way. No variant wins."),
    ],
)
def test_the_verdict_follows_the_clips_that_fewer_frames_harm(report, harm, verdict):
    random, paper = np.random.default_rng(0), np.tile([True, False], (2, 100))
    goes_small = {"paper": paper, "reversed": ~paper}
    scores = {name: random.normal(50, 5, (2, 2, 200)) for name in ("baseline", *report.WAYS)}
    scores["even"] += 4  # which beats the paper's method under any routing
    for selection in report.SELECTIONS:
        scores[selection] -= 10 * goes_small.get(harm, 0)
    rows = report.mixed(scores, goes_small)
    assert harm is None or report.best_variant(rows) == ("reversed-even" if harm == "paper" else "paper-even")
    assert report.verdicts(rows, "reversed-even").endswith(verdict)

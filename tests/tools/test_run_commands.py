"""The command line around a run, on the git backbone."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from mams_patches.data.manifest import read_manifest, write_manifest
from mams_tools.explain.pictures import Outcomes, tradeoff
from support import backbones
from support.commands import Page, refusal
from support.runs import train, train_long

MICRO = backbones.micro("git")


@pytest.fixture(scope="module")
def run(manifests, tmp_path_factory):
    return train_long(MICRO, manifests("videos"), tmp_path_factory.mktemp("commands") / "run", steps=160).folder


def test_help_does_not_import_torch():
    report = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mams_tools", "--help"], capture_output=True, text=True
    )
    assert "train" in report.stdout
    assert not re.search(r"\| +torch$", report.stderr, re.MULTILINE)


def test_train_prints_one_json_object_and_shows_its_progress(mams, manifests, tmp_path):
    done = mams(
        "train", "--data", manifests("videos"), "--out", tmp_path / "run", "--steps", 2, "--size", "tiny", "--json"
    )
    assert json.loads(done.stdout).items() >= {"backbone": "git", "method": "mams", "steps": 2}.items()
    assert re.search(r"2/2 .*loss=\d.*small=\d+%", done.stderr)
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (record["format"], record["seed"], record["mams"]["epsilon"]) == (1, 0, "auto")
    assert {"torch", "transformers", "mams"} <= record["versions"].keys()


def test_a_mistake_gets_one_line_and_status_2(mams, manifests, tmp_path):
    done = mams(
        "train",
        "--data",
        manifests("videos"),
        "--out",
        tmp_path / "run",
        "--size=tiny",
        "--set=cross_weight=-1",
        status=2,
        forked=True,
    )
    assert done.stderr == "mams: cross_weight must be a number, 0 or more, not -1\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set small_frames=12", "small_frames must be fewer than the video's 12 frames"),
        ("--set epsilom=0.1", "unknown setting 'epsilom'; did you mean epsilon?"),
        ("--set epochs=0", "epochs=0 is refused"),
        ("--set epochs", "KEY=VALUE"),
        ("--set heads=5", "must be a multiple of heads=5"),
        ("--set batch_size=64", "only 32 captions"),
        ("--set epsilon=0.1 --method baseline", "does nothing under --method baseline"),
        ("--nproc 3", "cannot be shared equally by 3 ranks"),
        ("--engine fairscale --set precision=fp16", "fairscale cannot scale an fp16 loss"),
        ("--method best", "unknown method 'best'"),
        ("--backbone blip", "unknown backbone 'blip'"),
        ("--set coverage=0.5", "need the method mams-glance"),
        ("--checkout .", "needs no checkout"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_is_made(command, manifests, tmp_path, arguments, message):
    common = ("train", "--data", manifests("videos"), "--out", tmp_path / "run", "--size", "tiny")
    assert message in refusal(command, *common, *arguments.split())
    assert not any(tmp_path.iterdir())


def test_a_run_is_never_overwritten_or_changed(command, run, manifests):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    again = ("train", "--data", manifests("videos"), "--out", run)
    assert "never overwritten" in refusal(command, *again)
    assert "has seed=0, not 1" in refusal(command, *again, "--resume", "--seed", 1)
    assert "has weights=None" in refusal(command, *again, "--resume", "--weights", "other.bin")
    assert "width comes with --weights" in refusal(command, *again[:-1], run / "new", "--weights", run, "--set=width=8")
    assert "has epsilon=auto, not 0.1" in refusal(command, *again, "--resume", "--set", "epsilon=0.1")
    assert json.loads(command(*again, "--resume", "--steps", 160, "--json"))["steps"] == 160
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


def test_a_resume_on_other_data_is_refused(command, run, manifests, tmp_path):
    unfinished = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    write_manifest(tmp_path / "fewer.jsonl", read_manifest(manifests("videos"))[1:])
    assert "no longer gives the clips" in refusal(
        command, "train", "--resume", "--out", unfinished, "--data", tmp_path / "fewer.jsonl"
    )
    assert "no checkpoint yet" in refusal(command, "evaluate", unfinished)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run.json", '{"format": 2}', "newer release"),
        ("run.json", '{"format": 1', "damaged"),
        ("checkpoints/step-000000160/checkpoint.json", '{"format": 2}', "newer release"),
        ("checkpoints/step-000000160/model.safetensors", "cut", "damaged"),
    ],
)
def test_a_newer_or_damaged_run_is_named(command, run, tmp_path, file, content, message):
    (shutil.copytree(run, tmp_path / "run") / file).write_text(content)
    assert message in refusal(command, "evaluate", tmp_path / "run")


def test_evaluate_agrees_with_score_and_other_routings_get_their_own_files(command, run, manifests):
    options = ("--metrics", "bleu4,rouge_l,cider", "--json")
    evaluated = json.loads(command("evaluate", run, *options))
    scored = json.loads(command("score", evaluated["predictions"], "--references", manifests("videos"), *options))
    assert all(evaluated[key] == scored[key] for key in ("bleu4", "meteor", "rouge_l", "cider", "small_share"))
    assert evaluated["cider"] > 100
    forced = json.loads(command("evaluate", run, "--module", "small", "--tokenizer", "python", *options))
    assert (forced["small_share"], Path(forced["predictions"]).name) == (1, "test-module=small.jsonl")
    assert "module must be auto or small or large" in refusal(command, "evaluate", run, "--module", "medium")


def test_no_result_is_lost_to_fewer_metrics_or_other_data(command, run, manifests, tmp_path):
    moved, options = shutil.copytree(run, tmp_path / "run"), ("--tokenizer", "python", "--json", "--metrics")
    first = json.loads(command("evaluate", moved, *options, "rouge_l"))
    command("evaluate", moved, *options, "cider")
    record = json.loads((moved / "run.json").read_text())
    (moved / "run.json").write_text(json.dumps(record | {"manifests": ["gone.jsonl"]}))
    write_manifest(
        tmp_path / "m.jsonl", [replace(clip, split="test") for clip in read_manifest(manifests("videos"))[:5]]
    )
    assert json.loads(command("evaluate", moved, "--data", tmp_path / "m.jsonl", *options, "cider"))["videos"] == 5
    kept = json.loads((moved / "metrics" / "test.json").read_text())
    assert (kept["videos"], kept["rouge_l"]) == (3, first["rouge_l"]) and kept["cider"] > 0


def test_no_metric_outlives_its_references(command, run, manifests, tmp_path):
    moved, clips = shutil.copytree(run, tmp_path / "run"), read_manifest(manifests("videos"))
    record = json.loads((moved / "run.json").read_text())
    (moved / "run.json").write_text(json.dumps(record | {"manifests": ["../m.jsonl"]}))
    for metric, references in (("rouge_l", clips), ("cider", [replace(clip, captions=("other",)) for clip in clips])):
        write_manifest(tmp_path / "m.jsonl", references)
        command("evaluate", moved, "--tokenizer", "python", "--metrics", metric)
    kept = json.loads((moved / "metrics" / "test.json").read_text())
    assert (kept["rouge_l"], kept["cider"]) == (None, 0)


def test_caption_takes_files_and_folders_and_names_a_bad_video(command, run, manifests, tmp_path):
    red, green = (clip.video for clip in read_manifest(manifests("videos"))[:2])
    shutil.copy(red, tmp_path / "red.mkv")
    (tmp_path / "empty.mp4").touch()
    assert "empty.mp4" in refusal(command, "caption", run, tmp_path, green)
    rows = json.loads(command("caption", run, tmp_path, green, "--skip-bad", "--module", "small", "--json"))["captions"]
    assert [(row["id"], row["module"], len(row["frames"])) for row in rows] == [
        (str(tmp_path / "red.mkv"), "small", 2),
        (str(green), "small", 2),
    ]
    assert "red" in rows[0]["caption"] and "green" in rows[1]["caption"]


def test_skip_bad_leaves_a_training_video_out(command, manifests, tmp_path, caplog):
    clips = read_manifest(manifests("videos"))
    (tmp_path / "cut.mkv").write_bytes(clips[0].video.read_bytes()[:3000])
    write_manifest(tmp_path / "m.jsonl", [replace(clips[0], video=tmp_path / "cut.mkv"), *clips[1:]])
    arguments = ("train", *MICRO.arguments(epochs=1), "--data", tmp_path / "m.jsonl", "--out", tmp_path / "run")
    assert "cut.mkv" in refusal(command, *arguments)
    assert json.loads(command(*arguments, "--skip-bad", "--json"))["steps"] == 30 // 8
    assert "left out 1 of 16 clips" in caplog.text


@pytest.mark.parametrize(
    ("method", "settings", "remedy"),
    [("mams", {"epsilon": 1}, "epsilon=auto"), ("mams-glance", {"coverage": 1.5}, "another coverage")],
)
def test_a_starved_module_gets_a_warning(manifests, tmp_path, caplog, method, settings, remedy):
    train(MICRO, manifests("videos"), tmp_path / "run", method, epochs=1, **settings)
    assert f"the small module trained on 0.0% of epoch 1; try {remedy}" in caplog.text


def test_explain_writes_one_self_contained_page_in_which_text_stays_text(command, run, manifests, tmp_path):
    nasty, clips = "<script>alert(1)</script> & {{ 7 * 7 }}", read_manifest(manifests("videos"))
    write_manifest(tmp_path / "m.jsonl", [replace(clip, id=f"<b>{clip.id}", captions=(nasty,)) for clip in clips])
    command("explain", run, "--data", tmp_path / "m.jsonl", "--out", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert nasty in page.text and "<b>test-20" in page.text
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(sources) == 2 + 3 * 4 and all(source.startswith("data:image/") for source in sources)
    assert sum(attributes.get("class") == "kept" for _, attributes in page.tags) == 3 * 2

    video = shutil.copy(clips[0].video, tmp_path / '"><i>.mkv')
    assert json.loads(command("explain", run, video, "--out", tmp_path / "page.html", "--json"))["videos"] == 1
    assert '"><i>.mkv' in Page(tmp_path / "page.html").text
    assert "must name an .html file" in refusal(command, "explain", run, "--out", video)


def test_the_tradeoff_curve_follows_the_routers_order(manifests):
    clips = read_manifest(manifests("videos"))[:4]

    def rows(module, right, scores):
        captions = (clip.captions[0] if is_right else "nothing" for clip, is_right in zip(clips, right, strict=True))
        return [
            {"id": clip.id, "caption": caption, "module": module, "score": score, "frames": [0]}
            for clip, caption, score in zip(clips, captions, scores, strict=True)
        ]

    small, large = rows("small", [0, 1, 0, 1], [0.1, 0.9, 0.2, 0.8]), rows("large", [1] * 4, [0] * 4)
    curve = tradeoff(Outcomes([large[0], small[1], large[2], small[3]], small, large), clips, learned=True)
    assert curve.ciders[0] == curve.ciders[2] == pytest.approx(curve.own_cider)
    assert curve.ciders[2] > curve.ciders[3] > curve.ciders[4]
    assert curve.random_cider == pytest.approx((curve.ciders[0] + curve.ciders[4]) / 2)


def test_doctor_gives_a_command_for_all_that_is_missing(mams, tmp_path):
    bare = os.environ | {"PATH": "", "JAVA_HOME": "", "HOME": str(tmp_path), "MAMS_UPSTREAM_DIR": str(tmp_path)}
    checks = {
        check["name"]: check for check in json.loads(mams("doctor", "--json", env=bare, cwd=tmp_path).stdout)["checks"]
    }
    assert {"torch", "transformers", "gpu", "java", "deepspeed", "apex", "univl checkout"} <= checks.keys()
    assert all(check["ok"] or check["mend"] for check in checks.values())
    assert checks["torch"]["ok"] and not checks["java"]["ok"]


def test_a_run_from_before_random_frames_existed_captions_as_it_did(run, command, manifests, tmp_path):
    old = shutil.copytree(run, tmp_path / "old")
    record = json.loads((old / "run.json").read_text())
    del record["mams"]["random_frames"]
    (old / "run.json").write_text(json.dumps(record))
    video = read_manifest(manifests("videos"))[0].video
    assert command("caption", old, video, "--json") == command("caption", run, video, "--json")

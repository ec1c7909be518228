"""What every backbone must do through `mams train`, `evaluate` and `caption`."""

import json
import multiprocessing
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import mams
from mams.trained import RunModel
from mams_core import Mams
from mams_core.routing import thresholds_for_share
from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import read_manifest, write_manifest
from mams_patches.data.video import read_frames
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.calibration import calibrate
from mams_patches.models.options import Loading
from mams_patches.models.weights import load_exactly
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run import open_run
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.upstream.patched_copy import checkout_for
from mams_tools.bench.meters import flop_counter
from mams_tools.bench.random_weights import run_bench
from mams_tools.export.folder import export
from support import backbones
from support.runs import evaluate, files_that_name, hidden, train, weights_of

METRICS = ("bleu4", "rouge_l", "cider")


@pytest.fixture(scope="module")
def run(micro, learnt_run):
    return learnt_run(micro.name)


@pytest.fixture
def captioner(run):
    with load_backbone(run.backbone).open(run, checkout_for(run.backbone, None)) as opened:
        load_exactly(opened.model, chosen_checkpoint(run).weights)
        yield opened


@pytest.mark.parametrize("method", ["baseline", "mams-adaptive", "mams-learned"])
def test_the_other_methods_train_and_evaluate(micro, manifest, tmp_path, method):
    trained = train(micro, manifest, tmp_path / "run", method, steps=2)
    assert any(name.startswith("mams.small.") for name in weights_of(trained)) == (method != "baseline")
    assert any(name.startswith("mams.routers.") for name in weights_of(trained)) == (method == "mams-learned")
    result = evaluate(trained, metrics=METRICS, tokenizer="python")
    assert (result["videos"], result["step"]) == (3, 2)


def test_only_training_clips_reach_the_loader_and_every_parameter_the_optimiser(micro, manifest, tmp_path):
    clips, seen = read_manifest(manifest), {}
    absent = {"video": tmp_path / "absent.mkv"} if micro.data == "videos" else {"features": tmp_path / "absent.npy"}
    # Held-out clips come first, where a split by position would take them, and reading one would fail.
    held_out = [replace(clip, **absent) for clip in clips if clip.split != "train"]
    write_manifest(tmp_path / "manifest.jsonl", held_out + clips[:16])

    def engage(original, trainer, captioner, optimizer, *rest, **options):
        optimised = [id(each) for group in optimizer.param_groups for each in group["params"]]
        seen["twice"] = len(optimised) - len(set(optimised))
        parameters = captioner.model.named_parameters()
        seen["left out"] = [name for name, each in parameters if each.requires_grad and id(each) not in optimised]
        seen["trainer"] = trainer
        return original(trainer, captioner, optimizer, *rest, **options)

    with Hooks() as hooks:
        hooks.wrap(RunTrainer, "engage", engage)
        train(micro, tmp_path / "manifest.jsonl", tmp_path / "run", "mams-learned", epochs=1)
    assert len(seen.pop("trainer").loader.dataset) == sum(len(clip.captions) for clip in clips[:16])
    assert seen == {"twice": 0, "left out": []}


def test_a_moved_run_evaluates_and_keeps_its_results(run, tmp_path):
    moved = open_run(shutil.copytree(run.folder, tmp_path / "elsewhere"))
    with hidden(run.folder):
        result = evaluate(moved, "train", metrics=METRICS, tokenizer="python")
    assert result["small_share"] == 0.5  # The thresholds were calibrated on these clips.
    assert json.loads((moved.folder / "metrics" / "train.json").read_text())["cider"] == result["cider"]
    rows = [json.loads(line) for line in (moved.folder / "predictions" / "train.jsonl").read_text().splitlines()]
    assert [row["id"] for row in rows] == [f"train-{index}" for index in range(16)]
    for row in rows:
        assert len(row["significance"]) == run.settings["frames"]
        assert sum(row["significance"]) == pytest.approx(1, abs=1e-5)
        valid = sum(score > 0 for score in row["significance"])
        assert len(row["frames"]) == (valid if row["module"] == "large" else -(-valid // 2))
    assert list(run.logs.glob("events.out.tfevents.*"))
    assert not run.work.exists()


def test_an_export_gives_the_run_s_captions_without_the_run_or_its_data(run, manifest, tmp_path):
    files = [shutil.copy(clip.video or clip.features, tmp_path) for clip in read_manifest(manifest)[:4]]
    expected = mams.load(run.folder).caption(files)
    export(run, tmp_path / "exported")
    moved = (tmp_path / "exported").rename(tmp_path / "moved")
    with hidden(run.folder), hidden(manifest.parent):
        assert mams.load(moved).caption(files) == expected
    assert files_that_name(tmp_path.parents[1], moved) == files_that_name(Path.home(), moved) == []


def test_three_videos_on_two_ranks_score_as_in_one_process(run):
    alone = evaluate(run, metrics=METRICS, tokenizer="python")
    assert evaluate(run, metrics=METRICS, tokenizer="python", nproc=2) == alone
    assert alone["videos"] == 3
    assert alone["rouge_l"] > 0


def test_files_are_captioned_by_the_module_that_is_asked_for(run, manifest):
    files = [clip.video or clip.features for clip in read_manifest(manifest)[:4]]
    routings = [{"module": "small"}, {"module": "large"}, {"small_share": 1}]
    model, folder = mams.load(run.folder), Path.cwd()
    results = [model.caption(files, **routing) for routing in routings]
    assert [{each.module for each in captions} for captions in results] == [{"small"}, {"large"}, {"small"}]
    assert [each.video for each in results[0]] == files
    short = model.caption(files, module="large", max_tokens=1, beams=2)
    assert max(len(each.text.split()) for each in short) == 1 < max(len(each.text.split()) for each in results[1])
    for caption in model.stream(files[0], module="small"):
        assert (caption.text, Path.cwd()) == (results[0][0].text, folder)
        if files[0].suffix == ".npy":
            assert caption.times is None
        else:
            shown = read_frames(files[0], run.settings["frames"]).times[caption.frames]
            assert caption.times == pytest.approx(shown, abs=1e-3)


def test_route_and_caption_do_not_depend_on_the_batch(captioner, manifest):
    clips = read_manifest(manifest)[:16]
    together = captioner.predict(clips)
    assert {row["module"] for row in together} == {"small", "large"}
    for clip, row in list(zip(clips, together, strict=True))[::3]:
        (alone,) = captioner.predict([clip])
        assert all(alone[key] == row[key] for key in ("caption", "module", "frames"))


def test_the_log_follows_the_schedule_and_the_gradient(run):
    board = EventAccumulator(str(run.logs)).Reload()
    rates, norms = ([event.value for event in board.Scalars(f"train/{n}")] for n in ("learning_rate", "gradient_norm"))
    assert len(rates) == len(norms) == run.settings["steps"] and min(norms) > 0
    assert rates[0] < max(rates) == pytest.approx(run.settings["learning_rate"], rel=0.1)
    assert rates[-1] < max(rates) / 2


def test_thresholds_from_one_precision_hold_in_another(run, manifest):
    clips = read_manifest(manifest)[:16]
    with RunModel(run, Loading(precision="bf16")).open() as captioner:
        exact = captioner.mams.calibration.values
        calibrate(captioner, clips, 16)
        rough = captioner.mams.calibration.values
    drift, limits = (rough - exact).abs().max().item(), [thresholds_for_share(each, 0.5) for each in (exact, rough)]
    small = [int((rough > limits[0]).sum()), int((exact > limits[1]).sum())]
    moved = int(((rough > limits[0]) != (exact > limits[0])).sum())
    print(f"{run.backbone}: margins of spread {exact.std():.1e} move by {drift:.1e}; small {small}; {moved} moved")
    assert 0 < drift < max(1e-3, exact.std() / 4)
    assert small == pytest.approx([8, 8], abs=2)


@pytest.fixture
def spawning():
    """As on macOS. Python 3.14's fork server pickles a worker's data set too."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_workers_read_clips_side_by_side_where_processes_are_spawned(micro, run, manifest, spawning):
    if micro.data == "features":
        pytest.skip("it reads no video")
    clips, two_at_once = read_manifest(manifest)[:6], threading.Barrier(2, timeout=20)
    with RunModel(run).open() as captioner:
        expected = captioner.predict(clips)
    with RunModel(replace(run, settings=run.settings | {"workers": 2, "eval_batch_size": 3})).open() as captioner:
        read = captioner.read
        captioner.read = lambda clip: (two_at_once.wait(), read(clip))[1]
        found = captioner.predict(clips)
    assert [(row["caption"], row["frames"]) for row in found] == [(row["caption"], row["frames"]) for row in expected]


def test_a_scripts_own_loader_keeps_the_hooks_where_processes_are_spawned(micro, spawning, captioner):
    if checkout_for(micro.name, None) is None:
        pytest.skip("it has no script")
    assert list(DataLoader([1, 2], num_workers=1, collate_fn=lambda samples: samples[0])) == [1, 2]


def test_changing_the_caption_leaves_the_scores_unchanged(captioner, manifest):
    probes, losses = [], []
    captioner.model.train()
    with Hooks() as hooks:
        hooks.wrap(
            captioner.model.mams.adapter, "probe", lambda probe, batch: probes.append(probe(batch)) or probes[-1]
        )
        for caption in ("blue water", "a yellow bird flies over the old barn"):
            clips = [replace(clip, captions=(caption,)) for clip in read_manifest(manifest)[:4]]
            loaded = next(iter(captioner.load(clips, with_captions=True)))
            for module in captioner.model.children():
                module.eval()  # The encoders' own dropout is not the point.
            losses.append(captioner.loss(loaded).item())
    assert losses[0] != losses[1]
    assert torch.equal(probes[0].attention, probes[1].attention)
    assert torch.equal(probes[0].tokens, probes[1].tokens)


def test_mams_is_added_to_a_baseline_only_on_purpose(micro, manifest, run, tmp_path):
    baseline = train(micro, manifest, tmp_path / "baseline", "baseline", steps=2)
    added = train(micro, manifest, tmp_path / "added", weights=str(baseline.folder), steps=1, learning_rate=1e-12)
    before, after = weights_of(baseline), weights_of(added)
    assert all(torch.allclose(after[name], tensor, atol=1e-4) for name, tensor in before.items())
    with load_backbone(added.backbone).open(added, checkout_for(added.backbone, None)) as opened:
        load_exactly(opened.model, chosen_checkpoint(added).weights)
        small, large = (generator.state_dict() for generator in opened.generators())
        assert all(torch.allclose(tensor, large[name], atol=1e-4) for name, tensor in small.items())

    shutil.copyfile(chosen_checkpoint(baseline).weights, chosen_checkpoint(added).weights)
    chosen_checkpoint(added).with_checksums().save()
    with pytest.raises(UserError, match="has no MAMS weights"):
        evaluate(added)


def test_bench(micro):
    routing_flops = []

    def counted(dispatch, *arguments, **options):
        if routing_flops:
            return dispatch(*arguments, **options)
        with flop_counter() as counter:
            routed = dispatch(*arguments, **options)
        routing_flops.append(counter.get_total_flops())
        return routed

    with Hooks() as hooks:
        hooks.wrap(Mams, "dispatch", counted)
        hooks.replace(load_backbone(micro.name), "bench_steps", 6)
        result = run_bench(micro.name, "tiny", 1, 1, True, micro.settings | micro.bench, None)
    flops = {name: variant["flops"] for name, variant in result["variants"].items()}
    assert result["captions_equal"]
    assert flops["fast-small"] < flops["fast"] <= flops["upstream"]
    # The bench takes the difference of two whole captionings; here the router's own work was counted.
    assert routing_flops[0] > 0
    assert result["routing_overhead"] * flops["fast"] == pytest.approx(routing_flops[0])
    assert result["training_step"]["small_share"] == 0.5
    assert 0 < result["encoder_flops_glance"] < result["encoder_flops"]
    seconds = {name: variant["seconds"]["total"]["median"] for name, variant in result["variants"].items()}
    assert result["speedup_glance"] == seconds["upstream"] / seconds["glance-small"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "git" else pytest.mark.slow) for n in backbones.NAMES]
)
def test_bench_honours_the_precision(name, command):
    micro, modes = backbones.micro(name), []

    def noted(original, *arguments):
        modes.append(torch.is_autocast_enabled("cpu"))
        return original(*arguments)

    with Hooks() as hooks:
        hooks.wrap(Mams, "_survey", noted)
        result = json.loads(command("bench", *micro.arguments(), "--repeats", 1, "--precision", "bf16", "--json"))
    assert result["precision"] == result["training_step"]["precision"] == "bf16"
    assert modes and all(modes)

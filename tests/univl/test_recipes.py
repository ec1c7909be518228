"""The paper recipe against upstream's README, and that README's commands in a patched checkout."""

import argparse
import json
import logging
import os
import pickle
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mams_core import MamsConfig
from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import read_manifest
from mams_patches.errors import UserError
from mams_patches.models.weights import read_weights
from mams_patches.univl import assets, data
from mams_patches.univl.assets import bert_folder
from mams_patches.univl.backbone import SCRIPT
from mams_patches.univl.settings import UniVLSettings, recipe
from mams_patches.upstream.patched_copy import checkout_for
from mams_patches.upstream.patching import apply_series
from mams_patches.upstream.saved import sidecar_of
from mams_patches.upstream.script import loaded_script
from mams_tools.train.planning import Request, make_plan
from mams_tools.train.training import train
from support.backbones import checkout_or_skip, micro, pristine_copy
from support.runs import request, untrained
from support.saved import alone, evaluated_captions, loaded_captions, source_of


def readme_flags(dataset):
    readme = (checkout_or_skip("univl") / "README.md").read_text().replace("\\\n", " ")
    (command,) = (line for line in readme.splitlines() if SCRIPT in line and f"ckpt_{dataset}_caption" in line)
    words = shlex.split(command.replace("${DATATYPE}", dataset))
    return words[words.index(SCRIPT) + 1 :]


def parsed(arguments):
    with loaded_script(checkout_for("univl", None), SCRIPT, arguments, main=False) as script:
        return script.get_args.__wrapped__()


@pytest.mark.parametrize(("dataset", "upstream_name"), [("youcook2", "youcook"), ("msrvtt", "msrvtt")])
def test_the_paper_recipe_is_the_readmes(manifests, tmp_path, dataset, upstream_name):
    theirs = parsed(readme_flags(upstream_name))
    run, *_ = untrained(micro("univl"), manifests("features"), tmp_path / "run", "baseline")
    plan = make_plan(Request(tmp_path, None, "univl", "baseline", "paper", settings={"dataset": dataset, "nproc": 4}))
    run.settings.update(plan.settings.model_dump() | {"feature_width": 1024})
    ours = parsed(load_backbone("univl").training_arguments(run, plan.settings.epochs))
    names = ["lr", "epochs", "batch_size", "max_words", "max_frames", "warmup_proportion", "video_dim", "do_lower_case"]
    for name in (*names, *(f"{part}_num_hidden_layers" for part in ("text", "visual", "cross", "decoder"))):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert plan.settings.checkpoint == "best"

    assets.write_assets(
        plan.settings.model_copy(update={"vocabulary": "captions", "feature_width": 1024}), [], tmp_path
    )
    for part in ("visual", "cross", "decoder"):
        published = json.loads(
            (checkout_or_skip("univl") / "modules" / f"{part}-base" / f"{part}_config.json").read_text()
        )
        written = json.loads((tmp_path / part / f"{part}_config.json").read_text())
        assert {key for key, value in written.items() if value != published[key]} <= {"vocab_size"}


def test_the_paper_size_has_32_and_16_frames_under_mams_and_names_its_weights(manifests, tmp_path):
    checkout_or_skip("univl")
    asked = Request(tmp_path / "run", manifests("features"), "univl", "mams", "paper")
    plan = make_plan(asked)
    assert (plan.settings.frames, plan.mams.small_slots(plan.settings.frames)) == (32, (16,))
    with pytest.raises(UserError, match=r"https://github.com/microsoft/UniVL/releases/.*univl.pretrained.bin"):
        train(asked)
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, manifests):
    """A patched checkout, and the flags that point a README command at small data and a small model."""
    folder = tmp_path_factory.mktemp("readme")
    apply_series("univl", pristine_copy("univl", folder / "UniVL"))
    as_upstream = {"feature_width": 12, "frame_sampling": "first"}  # the rows that its checkpoints are given later
    settings = UniVLSettings.parse(recipe("tiny", "mams", None) | micro("univl").settings | as_upstream)
    clips = read_manifest(manifests("features"))[:16]
    assets.write_assets(settings, clips, folder)
    data.export_clips(folder, clips, settings, with_captions=True)
    flags = [
        *(f"--{part}_model={folder / part}" for part in assets.PARTS),
        *(f"--{part}_num_hidden_layers=1" for part in ("text", "visual", "cross", "decoder")),
        *(f"--{split}_csv={folder / data.IDS}" for split in ("train", "val")),
        *(f"--data_path={folder / data.TEXTS}", f"--features_path={folder / data.FEATURES}", "--init_model="),
        *("--video_dim=12", "--max_frames=8", "--max_words=8", "--epochs=2", "--num_thread_reader=0"),
    ]
    return folder, flags


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(workspace, out, launchers, *flags, dataset="youcook"):
    folder, small = workspace
    arguments = [SCRIPT, *readme_flags(dataset), *small, f"--output_dir={out}", *flags]
    # Without Java on the path, METEOR does not spend ten seconds starting.
    environment = os.environ | {"PATH": str(Path(sys.executable).parent), "GLOO_SOCKET_IFNAME": "lo"}
    options = {"cwd": folder / "UniVL", "env": environment, "stderr": subprocess.STDOUT}
    with (out / "output").open("w") as output:
        nodes = [
            subprocess.Popen([sys.executable, *launcher, *arguments], stdout=output, **options)
            for launcher in launchers
        ]
        try:
            assert [node.wait(600) for node in nodes] == [0] * len(nodes), (out / "output").read_text()[-5000:]
        finally:
            for node in nodes:
                node.terminate()
    assert re.search(r"BLEU_4: \d", (out / "log.txt").read_text())
    return read_weights(out / "pytorch_model.bin.1")


def run_here(workspace, out, *flags):
    """The script's caption of each clip, which it writes once for each of the clip's two references."""
    folder, small = workspace
    arguments = [*small, "--stage_two", "--do_lower_case", f"--output_dir={out}", *flags]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        with loaded_script(folder / "UniVL", SCRIPT, arguments, main=True):
            return (out / "hyp.txt").read_text().splitlines()[::2]


def test_the_readmes_youcook_command_takes_mams_flags_on_two_ranks(workspace, manifests, command, tmp_path, caplog):
    launcher = [
        "-m",
        "torch.distributed.launch",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    state = launch(workspace, tmp_path, [launcher], "--mams-method", "mams", "--mams-small-frames", "2")
    assert state["mams._extra_state"].tolist() == [1, 8, 2]
    assert len(state["mams.calibration._extra_state"]) == 32
    assert list((tmp_path / "tensorboard").iterdir())

    checkpoint, checkout = tmp_path / "pytorch_model.bin.1", workspace[0] / "UniVL"
    assert source_of(checkpoint, checkout).config == MamsConfig(small_frames=(2,))
    torch.save(state | {"args": argparse.Namespace()}, with_arguments := tmp_path / "with-arguments.bin")
    with caplog.at_level(logging.INFO):
        flags = ("--mams-method=mams", "--mams-small-frames=2", f"--init_model={with_arguments}")
        expected = run_here(workspace, tmp_path, "--do_eval", *flags, "--max_words=6")
    reported = (tmp_path / "log.txt").read_text()
    assert "Model config" in reported and "mams.small" not in reported and "unexpected" not in reported
    sidecar_of(checkpoint).unlink()
    source = source_of(checkpoint, checkout)  # The training's arguments count, and not that evaluation's.
    assert (source.config, source.run.settings["max_words"]) == (MamsConfig(small_frames=(2,)), 8)
    clips, settings = read_manifest(manifests("features"))[:16], ("--set=missing_transcript=", "--set=max_words=6")
    assert evaluated_captions(command, checkpoint, checkout, clips, tmp_path, *settings) == expected


def test_a_baseline_captions_as_in_the_script(workspace, manifests, command, tmp_path):
    expected = run_here(workspace, tmp_path, "--do_train", "--lr=0.005", "--epochs=6", "--batch_size=4")
    assert len(set(expected)) > 1
    best = re.findall(r"Model loaded from (.*)", (tmp_path / "log.txt").read_text())[-1]
    copy, checkout = alone(Path(best), tmp_path, with_sidecar=True), workspace[0] / "UniVL"
    clips = read_manifest(manifests("features"))[:16]
    assert evaluated_captions(command, copy, checkout, clips, tmp_path, "--set=missing_transcript=") == expected
    sidecar_of(copy).unlink()
    with pytest.raises(UserError, match="add --set frames=VALUE --set max_words=VALUE --set heads=VALUE"):
        source_of(copy, checkout)


def test_the_script_glances_at_the_features(workspace, manifests, command, tmp_path):
    flags = ("--mams-method=mams-glance", "--mams-coverage=-2", "--lr=0.005", "--epochs=8", "--batch_size=4")
    expected = run_here(workspace, tmp_path, "--do_train", *flags)
    assert len(set(expected)) > 1
    best = Path(re.findall(r"Model loaded from (.*)", (tmp_path / "log.txt").read_text())[-1])
    clips, checkout = read_manifest(manifests("features"))[:16], workspace[0] / "UniVL"
    assert source_of(best, checkout).config == MamsConfig.for_method("mams-glance", coverage=-2)
    assert evaluated_captions(command, best, checkout, clips, tmp_path, "--set=missing_transcript=") == expected


def test_the_readmes_msrvtt_command_runs_without_a_launcher(workspace, tmp_path):
    names = [f"clip{index}" for index in range(6513 + 497 + 2)]  # Upstream splits by position.
    captions = [{"video_id": name, "caption": "blue water"} for name in (*names[:8], *names[-2:])]
    (tmp_path / "data.json").write_text(
        json.dumps({"videos": [{"video_id": name} for name in names], "sentences": captions})
    )
    (tmp_path / "features").write_bytes(pickle.dumps({row["video_id"]: np.eye(6, 12) for row in captions}))
    paths = (f"--data_path={tmp_path / 'data.json'}", f"--features_path={tmp_path / 'features'}")
    launch(workspace, tmp_path, [[]], *paths, "--batch_size=4", "--mams-method=mams-learned", dataset="msrvtt")
    assert len((tmp_path / "hyp.txt").read_text().split("\n")) == 3
    np.save(tmp_path / "clip.npy", np.eye(6, 12))
    captions = loaded_captions(tmp_path / "pytorch_model.bin.1", workspace[0] / "UniVL", [tmp_path / "clip.npy"])
    assert captions * 2 == (tmp_path / "hyp.txt").read_text().splitlines()


@pytest.mark.slow
def test_torchrun_on_two_nodes_with_zero_2(workspace, tmp_path):
    meeting = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    launchers = [["-m", "torch.distributed.run", *meeting, f"--node_rank={node}"] for node in range(2)]
    flags = ("--mams-method=mams", "--mams-engine=deepspeed", "--mams-zero-stage=2")
    assert len(launch(workspace, tmp_path, launchers, *flags)["mams.recent._extra_state"]) == 64


@pytest.mark.slow
def test_the_deepspeed_launcher(workspace, tmp_path):
    meeting = [
        "--num_accelerators=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
        "--hostfile=/dev/null",
    ]
    launcher = [str(Path(sys.executable).with_name("deepspeed")), *meeting]
    state = launch(workspace, tmp_path, [launcher], "--mams-method=mams", "--mams-engine=deepspeed")
    assert len(state["mams.recent._extra_state"]) == 64


@pytest.mark.slow
def test_bert_base_uncased_comes_from_the_hub_in_upstreams_layout(tmp_path):
    folder = Path(bert_folder("bert-base-uncased", tmp_path, with_weights=True))
    arguments = ["--do_eval", "--stage_two", f"--bert_model={folder}", f"--output_dir={tmp_path}"]
    with loaded_script(checkout_for("univl", None), SCRIPT, arguments, main=False) as script:
        ours = script.init_model(script.get_args(), "cpu", 1, 0).bert.encoder.layer[11].output.LayerNorm.weight
    assert ours.equal(read_weights(folder / "pytorch_model.bin")["bert.encoder.layer.11.output.LayerNorm.gamma"])


@pytest.mark.parametrize(("content", "message"), [(b"junk", "damaged"), ({"bert.x": torch.ones(1)}, "does not fit")])
def test_bad_weights_are_named_and_leave_no_run(manifests, tmp_path, content, message):
    weights = tmp_path / "weights.bin"
    weights.write_bytes(content) if isinstance(content, bytes) else torch.save(content, weights)
    with pytest.raises(UserError, match=message):
        train(request(micro("univl"), manifests("features"), tmp_path / "run", weights=str(weights)))
    assert list(tmp_path.iterdir()) == [weights]

"""Write the smallest example of every format, and what the commands print for it.

    python tests/release/record.py FOLDER

Run it once for a release, with that release's packages on PYTHONPATH. Never record a release again to pass a test.
"""

import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from dataclasses import asdict
from pathlib import Path

import interface
import numpy as np
import torch
from interface import UPSTREAMS, mams
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import GitConfig, GitForCausalLM

import mams_patches
from mams_core import Adapter, MamsConfig
from mams_patches import git
from mams_patches.data.video import write_video

CAPTIONS = ("a red ball rolls", "the green frog sits", "blue water", "a yellow bird flies away")
COLOURS = ((230, 30, 30), (30, 200, 30), (30, 30, 230), (230, 230, 30))
STEPS, STOP = 120, 110
COMMON = f"steps={STEPS} width=16 heads=2 batch_size=8 dropout=0 learning_rate=0.01"
# Without dropout, whose masks differ between kinds of CPU, a resumed run can be compared with the finished one.
SETTINGS = {
    "git": f"{COMMON} frames=4 max_words=8 image_size=16 patch_size=8 layers=1",
    "swinbert": f"{COMMON} resolution=32 swin_width=4 swin_depths=1,1,1,1 feature_width=16 layers=1 max_words=8 "
    "max_generated=8 drop_path=0 swin_rate_factor=0.05 mask_prob=0.8",
    "univl": f"{COMMON} frames=8 max_words=8",
    "mplug2": f"{COMMON} read_size=28 min_length=2 max_length=12 decoder_layers=1 vision_rate_factor=0.05",
}
METHODS = {"git": "mams-learned", "swinbert": "mams", "univl": "mams", "mplug2": "mams-adaptive"}
DATA, FEATURES = "data/videos.jsonl", "data/features.jsonl"
SCORING = "--metrics bleu4,rouge_l,cider --tokenizer python"
PREPARE = "prepare custom --annotations data/captions.json"
TEXT = (".json", ".jsonl", ".md", ".html", ".tex", ".csv")


def assignments(backbone):
    return " ".join(f"--set {each}" for each in SETTINGS[backbone].split())


def write(name, value):
    Path(name).write_text(json.dumps(value, indent=1) + "\n")


def write_data():
    """The frames of a clip differ clearly, so that rounding cannot change which ones are kept."""
    random, rows = np.random.default_rng(0), []
    Path("data/clips").mkdir(parents=True)
    for index, split in enumerate(["train"] * 8 + ["test"] * 4):
        topic, stem = index % 4, Path(f"data/clips/{split}-{index:02d}")
        blocks = np.clip(random.normal(COLOURS[topic], 50, size=(8, 2, 3, 3)), 0, 255).astype(np.uint8)
        write_video(stem.with_suffix(".mkv"), blocks.repeat(16, 1).repeat(16, 2), 4)
        np.save(stem.with_suffix(".npy"), (random.normal(size=(5 + index % 5, 6)) + 4 * np.eye(6)[topic]).astype("f4"))
        rows.append({"video": stem.name, "split": split, "captions": [CAPTIONS[topic]]})
    write("data/captions.json", [*rows[:-1], rows[-1] | {"transcript": "a bird"}])
    mams(f"{PREPARE} --features data/clips --out {FEATURES}")
    write("data/captions.json", [*rows[:-1], rows[-1] | {"start": 0.25, "end": 1.75}])
    mams(f"{PREPARE} --videos data/clips --out {DATA}")


def write_runs():
    def line(name):
        data = FEATURES if name == "univl" else DATA
        return f"train --backbone {name} --method {METHODS[name]} --size tiny --data {data} {assignments(name)}"

    for name in SETTINGS:
        mams(f"{line(name)} --out runs/{name}")
    steps = itertools.count(1)

    def stop(*_):
        if next(steps) == STOP:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop), suppress(SystemExit):
        mams(f"{line('git')} --out runs/unfinished")


def results():
    """By run: the commands whose every value must stay."""
    lines = {}
    for name in (*SETTINGS, "unfinished"):
        suffix = "npy" if name == "univl" else "mkv"
        files = " ".join(map(str, sorted(Path("data/clips").glob(f"test-*.{suffix}"))))
        routings = ("", " --module small", " --module large --decoder upstream")
        lines[name] = [f"caption runs/{name} {files}{routing}" for routing in routings]
    lines["unfinished"] = lines["unfinished"][:1]
    for name in SETTINGS:
        lines[name].append(f"evaluate runs/{name} {SCORING}")
    ours, other = (f"runs/{name}/predictions/test.jsonl" for name in ("git", "swinbert"))
    lines["predictions"] = [f"score {ours} --references {DATA} --against {other} {SCORING}"]
    printed = {name: {line: mams(line) for line in each} for name, each in lines.items()}
    for result in (result for each in printed.values() for result in each.values()):
        result.pop("predictions", None)  # an absolute path
    return printed


def write_git_folder():
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    shape["initializer_range"] = 0.5
    words = {"vocab_size": 20, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 32}
    vision = {**shape, "image_size": 8, "patch_size": 4}
    model = GitForCausalLM(GitConfig(vision_config=vision, num_image_with_embedding=4, **shape, **words)).eval()
    git.attach(model, MamsConfig())
    for parameter in model.mams.small.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)  # A fresh copy of the large module must not pass for it.
    git.calibrate(model, [torch.randn(16, 4, 3, 8, 8)])
    git.save(model, "git-model")
    np.save("git-videos.npy", videos := torch.randn(6, 4, 3, 8, 8).numpy())
    ids, routes = git.load("git-model").generate(torch.from_numpy(videos), max_new_tokens=5, return_routes=True)
    return {"ids": ids.tolist(), "routes": [asdict(route) for route in routes]}


def write_patched_checkouts():
    """Only the series and the record, which hold no line of upstream's."""
    for name in UPSTREAMS:
        shutil.copytree(mams(f"patch-status {name}")["checkout"], f"scratch/{name}")
        mams(f"apply-patches {name} --checkout scratch/{name}")
        shutil.copytree(Path(mams_patches.__file__).with_name(name) / "series", f"patched/{name}")
        shutil.copy(f"scratch/{name}/.mams-patches.json", f"patched/{name}")


def json_keys(reproduce):
    """By what the commands need."""
    (weights,) = Path("reproduce/runs").glob("*-baseline-*/checkpoints/*/model.safetensors")
    stored = json.loads((weights.parents[2] / "run.json").read_text())["settings"]
    settings = " ".join(f"--set {key}={json.dumps(value, separators=(',', ':'))}" for key, value in stored.items())
    checkout = "univl --checkout scratch/univl"
    lines = {
        "nothing": [
            "doctor",
            f"{PREPARE} --videos data/clips --out scratch/manifest.jsonl",
            "train --resume --out runs/git",
            f"evaluate runs/git {SCORING}",
            "explain runs/git --out scratch/split.html --limit 1",
            "explain runs/git data/clips/test-08.mkv --out scratch/file.html",
            f"bench --backbone git --size tiny --repeats 1 {assignments('git')} --set max_words=12",
            "convert-clip scratch/clip.tar",
            f"{reproduce} --dry-run",
            reproduce,
        ],
        "swinbert": [f"check-baseline swinbert-msvd --weights {weights} --data {DATA} --tolerance 9999 {settings}"],
        "univl": [
            f"fetch {checkout}",
            f"apply-patches {checkout}",
            f"patch-status {checkout}",
            f"regenerate-patches {checkout} --dry-run",
            f"revert-patches {checkout}",
        ],
        "time": ["demo --out scratch/demo"],
    }
    interface.write_clip_archive("scratch/clip.tar")
    with interface.without_java(), interface.short_demo():
        return {need: {line: sorted(interface.keys(mams(line))) for line in each} for need, each in lines.items()}


def scrub(folder):
    """Logs hold upstream's words and the host's name."""
    shutil.rmtree(folder / "scratch")
    for path in list(folder.rglob("logs")):
        shutil.rmtree(path)
    for path in list(folder.rglob("*")):
        if path.name == ".lock":
            path.unlink()
        elif path.suffix in TEXT:
            path.write_bytes(path.read_bytes().replace(os.fsencode(folder), b"/elsewhere"))


def write_reproduce_folder():
    rows = f"--table 1,5 --backbone swinbert --dataset msvd --size tiny --data msvd={DATA}"
    smaller = "--set steps=40 --set width=8 --set feature_width=8 --set swin_width=2"
    mams(line := f"reproduce {rows} --jobs 1 --out reproduce {assignments('swinbert')} {smaller}")
    return line


def record(folder):
    write_data()
    write_runs()
    write("captions.json", results() | {"git-model": write_git_folder()})
    write_patched_checkouts()
    reproduce = write_reproduce_folder()
    described = {
        "reproduce": reproduce,
        "json_keys": json_keys(reproduce),
        "options": interface.options(),
        "script_flags": {name: interface.script_flags(name) for name in UPSTREAMS},
        "signatures": {each: interface.signatures(each, interface.public_names(each)) for each in interface.MODULES},
        "adapter_must_give": sorted(Adapter.__abstractmethods__),
    }
    write("interface.json", described)
    scrub(folder)


if __name__ == "__main__":
    print("recording", Path(mams_patches.__file__).parent)
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    with tempfile.TemporaryDirectory() as cache, chdir(target):
        os.environ["MAMS_CACHE_DIR"] = cache
        record(target.resolve())

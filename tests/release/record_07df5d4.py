"""Write the smallest example of each format that came after release 0.1, and what the commands print for it.

    python tests/release/record_07df5d4.py FOLDER

It ran once, with the packages of commit 07df5d4 on PYTHONPATH, some of whose internal modules it imports.
"""

import importlib
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import interface
import programs
import record
import torch
import transformers
from huggingface_hub import constants
from interface import UPSTREAMS, mams
from record import DATA, FEATURES, SCORING, assignments, write
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mams_patches
from mams_core import Adapter, MamsConfig
from mams_patches import smolvlm
from mams_patches.data.manifest import read_manifest

CAPTIONS = ("A red T-shirt.", "Zoë's frog", "Blue, 3.5 m", "An NBA bird!")
SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<global-img>",
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
]
TUNING = "steps=200 frames=4 batch_size=4 micro_batch=4 learning_rate=0.02"
TUNING += " prompt=? precision=fp32 encoder_precision=fp32"
PUBLIC = ("mams", "mams_core", "mams_patches.git", "mams_patches.smolvlm", *interface.ENTRIES)
RUNTIME = tuple(f"mams_patches.runtime.{name}" for name in ("errors", "scoring", "video"))


def write_base_models():
    letters = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    pieces.add_special_tokens(SPECIAL)
    pieces.save(str(Path("base/tokenizer.json")))
    write(
        "base/preprocessor_config.json", {"size": {"longest_edge": 64}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    )
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape["initializer_range"] = 0.5
    config = transformers.SmolVLMConfig(
        vision_config={**shape, "hidden_size": 8, "image_size": 32, "patch_size": 8},
        text_config={**shape, "model_type": "llama", "vocab_size": len(letters), "pad_token_id": 0},
        image_token_id=SPECIAL.index("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.SmolVLMForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(eos_token_id=len(SPECIAL) - 1, pad_token_id=0)
    model.save_pretrained("base")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("dino")


def write_runs():
    tuning = f"train --backbone smolvlm --size tiny --data {DATA} " + " ".join(
        f"--set {each}" for each in TUNING.split()
    )
    mams(f"{tuning} --method mams-learned --weights base --set glance=dino --out runs/smolvlm")
    mams(f"{tuning} --method mams-glance --weights {programs.HUB_NAME} --set glance=thumbnail --out runs/from-hub")
    for name, data in (("git", DATA), ("univl", FEATURES)):
        mams(f"train --backbone {name} --method mams --size tiny --data {data} {assignments(name)} --out runs/{name}")
    mams("export runs/smolvlm --out export")


def write_script_checkpoint():
    """UniVL's own script trains it, in a patched copy of the checkout."""
    assets, export, settings = (
        importlib.import_module(f"mams_patches.univl.{name}") for name in ("assets", "export", "settings")
    )
    loaded_script = importlib.import_module("mams_patches.injection.script").loaded_script
    scratch = Path("scratch").resolve()
    shutil.copytree(mams("patch-status univl")["checkout"], scratch / "univl")
    mams("apply-patches univl --checkout scratch/univl")
    small = {"width": 8, "heads": 2, "frames": 8, "max_words": 8, "feature_width": 6, "frame_sampling": "first"}
    chosen = settings.UniVLSettings.parse(settings.recipe("tiny", "baseline", None) | small)
    clips = read_manifest(Path(FEATURES))[:8]
    assets.write_assets(chosen, clips, scratch)
    export.export_clips(scratch, clips, chosen, with_captions=True)
    flags = [
        *(f"--{part}_model={scratch / part}" for part in assets.PARTS),
        *(f"--{part}_num_hidden_layers=1" for part in ("text", "visual", "cross", "decoder")),
        *(f"--{split}_csv={scratch / export.IDS}" for split in ("train", "val")),
        *(f"--data_path={scratch / export.TEXTS}", f"--features_path={scratch / export.FEATURES}", "--init_model="),
        *("--video_dim=6", "--max_frames=8", "--max_words=8", "--epochs=60", "--num_thread_reader=0", "--lr=0.02"),
        *("--do_train", "--stage_two", "--do_lower_case", "--batch_size=4", f"--output_dir={scratch / 'out'}"),
        *("--mams-method=mams", "--mams-small-frames=2"),
    ]
    with interface.without_java(), loaded_script(scratch / "univl", "main_task_caption.py", flags, main=True):
        pass
    Path("script").mkdir()
    for file in (scratch / "out").glob("pytorch_model.bin.59*"):
        shutil.copy(file, "script")


def write_saved_folders():
    programs.lora_trainer().train()
    for name in ("README.md", "training_args.bin"):  # PEFT's words, and a pickle that resuming does not read
        for file in Path("trainer").rglob(name):
            file.unlink()
    model = transformers.SmolVLMForConditionalGeneration.from_pretrained("base")
    model.lm_head.requires_grad_(False)  # The folder then names it as shared.
    smolvlm.attach(model, MamsConfig(similarity="cosine"), frames=4, prompt="Say.")
    for parameter in (each for each in model.mams.small.parameters() if each.requires_grad):
        parameter.data += 0.3 * torch.randn_like(parameter)  # A fresh copy of the large module must not pass for it.
    smolvlm.calibrate(model, [smolvlm.Collator(model)(programs.rows("train"))])
    smolvlm.save(model, "smolvlm-model")
    return {folder: programs.results_of(folder) for folder in ("smolvlm-model", "trainer/checkpoint-2")}


def results():
    videos, features = (
        " ".join(map(str, sorted(Path("data/clips").glob(f"test-*.{each}")))) for each in ("mkv", "npy")
    )
    lines = {
        name: [f"caption {name} {features if 'univl' in name else videos}", f"evaluate {name} {SCORING}"]
        for name in ("runs/smolvlm", "runs/from-hub", "runs/git", "runs/univl")
    }
    lines["export"] = [f"caption export {videos}"]
    lines["script"] = [f"caption --model script/pytorch_model.bin.59 {features} --set missing_transcript="]
    printed = {name: {line: mams(line) for line in each} for name, each in lines.items()}
    for result in (result for each in printed.values() for result in each.values()):
        result.pop("predictions", None)  # an absolute path
    return printed


def described():
    lines = [
        "settings git",
        "cache",
        "export runs/git --out scratch/export",
        f"compare runs/git runs/smolvlm {SCORING}",
        "explain runs/git data/clips/test-08.mkv --segments 1 --out page.html",
    ]
    signatures = {each: interface.signatures(each, interface.public_names(each)) for each in (*PUBLIC, *RUNTIME)}
    return {
        "json_keys": {line: sorted(interface.keys(mams(line))) for line in lines},
        "options": interface.options(),
        "script_flags": {name: interface.script_flags(name) for name in UPSTREAMS},
        "signatures": signatures,
        "adapter_must_give": sorted(Adapter.__abstractmethods__),
    }


def record_all(folder):
    Path("base").mkdir()
    write_base_models()
    programs.put_in_cache("base", constants.HF_HUB_CACHE)
    with mock.patch.object(record, "CAPTIONS", CAPTIONS):
        record.write_data()
    write_runs()
    write_script_checkpoint()
    write("captions.json", results() | write_saved_folders())
    write("interface.json", described())
    record.scrub(folder)


if __name__ == "__main__":
    print("recording", Path(mams_patches.__file__).parent)
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    with tempfile.TemporaryDirectory() as cache, chdir(target):
        os.environ["MAMS_CACHE_DIR"], constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = cache, f"{cache}/hub", True
        record_all(target.resolve())

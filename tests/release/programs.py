"""A user's programs, which a release ran to store its files and today's code runs to read them."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import peft
import torch
from transformers import SmolVLMForConditionalGeneration, Trainer, TrainingArguments

from mams_core import MamsConfig
from mams_patches import smolvlm

HUB_NAME = "someone/tiny-smolvlm"


def put_in_cache(folder, cache):
    """As if `folder` had been downloaded as HUB_NAME."""
    repository, commit = Path(cache, f"models--{HUB_NAME.replace('/', '--')}"), "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)


def rows(split):
    found = map(json.loads, Path("data/videos.jsonl").read_text().splitlines())
    return [{"video": f"data/{row['video']}", "captions": row["captions"]} for row in found if row["split"] == split]


def lora_trainer():
    """Four updates, with a checkpoint after every two."""
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=r".*text_model.*[qv]_proj")
    model = peft.get_peft_model(SmolVLMForConditionalGeneration.from_pretrained("base"), lora)
    smolvlm.attach(model, MamsConfig(similarity="cosine", router="learned"), frames=2, prompt="?", glance="thumbnail")
    steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    arguments = TrainingArguments("trainer", use_cpu=True, disable_tqdm=True, report_to="none", **steps)
    return Trainer(model, arguments, smolvlm.Collator(model), rows("train"))


def results_of(folder):
    """What a folder that `save` or a `Trainer` wrote makes of the test clips."""
    model = smolvlm.load(folder)
    batch = smolvlm.Collator(model)(rows("test"))
    ids, routes = model.generate(**batch, max_new_tokens=4, return_routes=True)
    return {"ids": ids.tolist(), "routes": [asdict(route) for route in routes], "loss": model(**batch).loss.item()}

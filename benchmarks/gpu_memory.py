"""The GPU memory that a paper-size run takes, beside the estimate of `mams reproduce --dry-run`.

    python benchmarks/gpu_memory.py "swinbert, 32 frames, mams"

It trains on one GPU, from random weights, with the recipe's engine, precision and micro-batch, and then captions.
"""

import argparse
import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mams.trained import RunModel
from mams_patches.data.manifest import write_manifest
from mams_patches.logs import configure_logging
from mams_patches.training.run import open_run
from mams_tools.bench.meters import hardware
from mams_tools.evaluate.evaluation import evaluate
from mams_tools.reproduce.memory import estimate
from mams_tools.reproduce.memory.counting import costliest_batch, paper_models
from mams_tools.train.planning import make_plan
from mams_tools.train.training import train

# fp16 skips its first steps, and Adam's state exists only after one that is applied.
STEPS = 16


def measure(backbone: str, method: str, size: str, settings: dict, folder: Path) -> dict:
    request, batch = costliest_batch(backbone, method, size, settings, folder)
    clips = [replace(batch[0], id=f"clip{n}", split="train") for n in range(STEPS * len(batch))]
    write_manifest(request.data, [*clips, *(replace(clip, id=f"test-{clip.id}", split="test") for clip in batch)])
    alone = {"nproc": 1, "batch_size": len(batch), "micro_batch": len(batch), "steps": STEPS}
    request = replace(request, settings=request.settings | alone | {"checkpoint": "last", "calibration_clips": 8})
    train(request)
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    evaluate(RunModel(open_run(request.out)), "test", metrics=["rouge_l"], tokenizer="python")
    gigabytes = {f"{kind}_gigabytes": round(peak / 1e9, 1) for kind, peak in peaks.items()}
    return gigabytes | {"estimate": asdict(estimate(make_plan(request))), "hardware": hardware()}


if __name__ == "__main__":
    models = dict(paper_models())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    name = parser.parse_args().model
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    configure_logging()
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps({"model": name} | measure(*models[name], Path(temporary))))

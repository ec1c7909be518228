"""The model card. It states only what the run recorded."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import jinja2
from huggingface_hub import ModelCardData

from mams_patches.files import read_record
from mams_patches.scoring import METRICS
from mams_patches.training.run import Run
from mams_tools.evaluate.evaluation import METRICS_FORMAT


def model_card(run: Run, metrics: Path, step: int) -> str:
    base = run.weights if re.fullmatch(r"[\w.-]+/[\w.-]+", run.weights or "") else None
    header = ModelCardData(
        base_model=base, library_name="mams", pipeline_tag="video-text-to-text", tags=["video-captioning", run.backbone]
    )
    files = (metrics / f"{split}.json" for split in ("val", "test"))
    scores = [read_record(file, METRICS_FORMAT) for file in files if file.is_file()]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mams_tools.export"), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return templates.get_template("card.md").render(
        header=header.to_yaml(),
        run=run,
        base=base,
        step=step,
        metrics=METRICS,
        scores=[each for each in scores if each.get("step") == step],
        # JSON keeps a prompt on one line, where the indentation makes it code and not markup.
        settings=json.dumps(run.settings | (asdict(run.mams) if run.mams else {}), indent=1),
    )

"""Filling the page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.files import atomic_path
from mams_patches.models.captioning import Prediction
from mams_patches.runs.folder import Run
from mams_tools.explain import pictures
from mams_tools.explain.analysis import Outcomes, tradeoff
from mams_tools.runs.evaluation import Inference, predict_clips


def write_page(run: Run, out: Path, shown: Sequence[Clip], scored: Sequence[Clip], inference: Inference) -> None:
    """A card for each of `shown`, and the run's plots from `scored`, which have captions and may be empty."""
    if run.mams is None:
        raise UserError(f"{run.folder} is a baseline, which routes nothing; explain a run that was trained with MAMS")
    clips = [*scored, *(clip for clip in shown if clip not in scored)]
    routings = [{}, {"module": run.mams.module_names[-2]}, {"module": "large"}]
    routed, small, large = predict_clips(run, clips, routings, inference)

    learned = run.mams.router == "learned"
    score_name = "router's score" if learned else "f̃"
    overview = None
    if scored:
        outcomes = Outcomes(*(rows[: len(scored)] for rows in (routed, small, large)))
        curve = tradeoff(outcomes, scored, learned)
        plots = pictures.score_histogram(outcomes.routed, score_name), pictures.tradeoff_plot(curve)
        overview = {"videos": len(scored), "split": scored[0].split, "tradeoff": curve, "plots": plots}

    backbone = load_backbone(run.backbone)
    settings, places = backbone.settings(run), [clips.index(clip) for clip in shown]
    cards = [_card(clips[i], backbone.pictures(settings, clips[i]), routed[i], small[i], large[i]) for i in places]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mams_tools.explain"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("page.html").render(
        run=run, overview=overview, cards=cards, learned=learned, score_name=score_name, colours=pictures
    )
    with atomic_path(out) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")  # A file name need not be valid text.


def _card(clip: Clip, frames: np.ndarray | None, routed: Prediction, small: Prediction, large: Prediction) -> Any:
    is_small = routed["module"] != "large"
    kept, scores = (routed if is_small else small)["frames"], routed["significance"]
    strip = [
        {
            "index": index,
            "picture": None if frames is None else pictures.thumbnail(frames[index]),
            "significance": scores[index],
            "height": scores[index] / max(scores),
            "kept": index in kept,
        }
        for index in large["frames"]
    ]
    other = large if is_small else small
    return {"clip": clip, "routed": routed, "other": other, "is_small": is_small, "strip": strip}

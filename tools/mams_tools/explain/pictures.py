"""Plots and thumbnails, as data URLs."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from mams_patches.models.captioning import Prediction
from mams_tools.explain.analysis import Tradeoff

SMALL, LARGE, GREY = "#0b7a63", "#b3541e", "#6b7280"
THUMBNAIL = 96


def thumbnail(pixels: np.ndarray) -> str:
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    picture.save(file, "JPEG", quality=85, subsampling=0)
    return _data_url("image/jpeg", file)


def score_histogram(routed: Sequence[Prediction], score_name: str) -> str:
    figure, axes = _plot(score_name, "videos")
    scores = [[row["score"] for row in routed if (row["module"] == "large") == is_large] for is_large in (False, True)]
    axes.hist(scores, bins=30, stacked=True, color=[SMALL, LARGE], label=["small module", "large module"])
    if len(thresholds := {round(row["threshold"], 5) for row in routed}) == 1:
        axes.axvline(thresholds.pop(), color=GREY, linestyle="--", label="threshold")
    return _finish(figure, axes)


def tradeoff_plot(tradeoff: Tradeoff) -> str:
    figure, axes = _plot("share sent to the small module", "CIDEr")
    axes.plot(tradeoff.shares, tradeoff.ciders, color=SMALL, label="this router")
    axes.plot([0, 1], tradeoff.ciders[[0, -1]], color=GREY, linestyle="--", label="random routing")
    axes.plot(tradeoff.own_share, tradeoff.own_cider, "o", color="black", label="as routed")
    return _finish(figure, axes)


def _plot(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.4, 2.5), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _finish(figure: Figure, axes: Axes) -> str:
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"

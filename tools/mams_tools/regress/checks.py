"""The checks that apply to a backbone: their differences, and how much of one rounding may explain."""

import contextlib
import gc
import importlib
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from mams_patches import ranks
from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.launch import check_rank_count
from mams_patches.models.captioner import Captioner
from mams_patches.models.weights import read_weights, save_weights
from mams_patches.models.writer import packages_with
from mams_patches.training import engines
from mams_patches.training.run import Run
from mams_patches.training.settings import EngineSettings
from mams_patches.upstream.flags import METHOD_FIELDS
from mams_patches.upstream.patched_copy import checkout_for
from mams_patches.upstream.recording import Recording, Regression, Trial
from mams_tools.regress import inputs
from mams_tools.regress.processes import record
from mams_tools.train.creation import create_run
from mams_tools.train.planning import Plan, Request, make_plan
from mams_tools.train.update_check import compare_update, describe_engine, norm

log = logging.getLogger(__name__)
_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = {"cpu": 1e-4, "cuda": 1e-3}  # A GPU adds up gradients in an order that changes between runs.
_NOISE_FLOOR = 1e-2  # of the whole gradient. That of a key's bias is nothing but rounding.
_NUDGE, _NUDGES = 1e-4, 2

Captions = tuple[Sequence[str], Sequence[str]]
"""Ours, and the reference's."""
_FEW_CLIPS = {
    **dict.fromkeys(("batch_size", "micro_batch", "eval_batch_size"), inputs.BATCH),
    **{"nproc": 1, "workers": 0, "steps": None, "cache_frames": False, "checkpoint": "last"},
}
_PLAIN = {"engine": "torch", "precision": "fp32"}


@dataclass(frozen=True)
class Check:
    name: str
    against: str
    difference: float
    tolerance: float
    note: str = ""

    @property
    def passed(self) -> bool:
        """False for a difference that is not a number."""
        return self.difference <= self.tolerance


def run_checks(request: Request) -> tuple[Plan, list[Check]]:
    """`request.out` is an empty folder to work in."""
    check_rank_count(1)
    plan = _plan(request)
    backbone, folder = load_backbone(plan.backbone), request.out
    engines.check_engine(plan.settings)
    checkout = checkout_for(plan.backbone, request.checkout)
    pinned = checkout and inputs.export_pinned(plan.backbone, request.checkout, folder / "pinned")
    regression = _regression_of(plan.backbone)

    known = (
        inputs.captioned_clips(request.data) if request.data else inputs.generate_clips(backbone, plan.settings, folder)
    )
    clips = [replace(clip, captions=clip.captions[:1]) for clip in known[: inputs.CLIPS]]
    backbone.reader(plan.settings).unreadable(clips, skip_bad=False)
    plain = replace(plan, settings=plan.settings.model_copy(update=_PLAIN))
    run = create_run(replace(request, out=folder / "run", data=request.data or folder), plain, known, data_digest="")
    weights, checks = folder / "weights.safetensors", []

    def check_model(captioner: Captioner) -> None:
        if request.weights is None and plan.settings.from_scratch:
            inputs.roughen(captioner.model)
        if regression is not None:
            save_weights(captioner.model.state_dict(), weights)
            if regression.has_fast_decoder:
                checks.append(check_decoder(captioner, clips))
        checks.append(check_update(captioner, clips, plan.settings))

    with Hooks() as hooks:
        hooks.set(os.environ, "NVIDIA_TF32_OVERRIDE", "0")  # fp32 convolutions would otherwise keep only 10 bits.
        ranks.start_process_group()
        inputs.with_starting_model(backbone, inputs.without_mams(run), clips, checkout, check_model)
        if regression is not None:
            gc.collect()
            torch.cuda.empty_cache()
            checks[:0] = check_against_reference(regression, run, clips, weights, checkout, pinned)
    return plan, checks


def check_against_reference(
    regression: Regression, run: Run, clips: Sequence[Clip], weights: Path, checkout: Path | None, pinned: Path | None
) -> list[Check]:
    random, against = torch.Generator().manual_seed(0), regression.reference

    def side(is_ours: bool) -> Recording:
        log.info("running %s", "our model" if is_ours else f"the model of {against}")
        with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
            own = replace(run, folder=Path(temporary))
            own.assets.symlink_to(run.assets)
            own.work.mkdir()
            trial = Trial(own, clips, weights, checkout if is_ours else pinned, is_ours)
            return record(regression.record, trial, brief=True)

    def nudged() -> Captions:
        state = read_weights(weights)
        nudge(dict.fromkeys(state.values()), random)
        save_weights(state, weights)
        return side(True).captions, side(False).captions

    ours, theirs = side(True), side(False)
    checks = [
        compare_losses(ours, theirs, against),
        compare_gradients(ours.gradients, theirs.gradients, against, ranks.device().type),
    ]
    may_be_tied = all(check.passed for check in checks)
    captions = (ours.captions, theirs.captions)
    return [*checks, compare_captions("captions", against, captions, nudged if may_be_tied else None)]


def check_decoder(captioner: Captioner, clips: Sequence[Clip]) -> Check:
    log.info("captioning with both decoders")
    random = torch.Generator().manual_seed(0)

    def captions(fast: bool) -> list[str]:
        captioner.fast = fast
        return [row["caption"] for row in captioner.predict(clips)]

    def nudged() -> Captions:
        nudge(captioner.model.parameters(), random)
        return captions(True), captions(False)

    return compare_captions("fast decoder", "upstream's decoder", (captions(True), captions(False)), nudged)


def check_update(captioner: Captioner, clips: Sequence[Clip], settings: EngineSettings) -> Check:
    log.info("taking one update")
    captioner.fast = False
    batches = list(captioner.load(clips, with_captions=True))
    error, tolerance = compare_update(settings, captioner.model, captioner.loss, batches)
    return Check("update", "plain fp32", error, tolerance, describe_engine(settings))


def _plan(request: Request) -> Plan:
    """MAMS is off, so its settings are left out: the options of a `mams train` command can be given as they are."""
    given = {key: value for key, value in request.settings.items() if key not in METHOD_FIELDS}
    asked = replace(request, method="baseline", settings=given | _FEW_CLIPS)
    if request.weights is None:
        with contextlib.suppress(UserError):  # A backbone that only fine-tunes refuses, and keeps its own weights.
            return make_plan(replace(asked, settings={"from_scratch": True, **asked.settings}))
    return make_plan(asked)


def _regression_of(name: str) -> Regression | None:
    if name not in packages_with("regression"):
        return None
    regression: Regression = importlib.import_module(f"mams_patches.{name}.regression").REGRESSION
    return regression


def compare_losses(ours: Recording, theirs: Recording, against: str) -> Check:
    found, expected = ours.losses[0], theirs.losses[0]
    return Check("loss", against, abs(found - expected) / max(abs(expected), 1), _LOSS_TOLERANCE, f"{found:.6g}")


def compare_gradients(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], against: str, device: str) -> Check:
    """By the worst tensor. A missing gradient counts as zero."""
    zero, errors = torch.zeros(()), {}
    floor = _NOISE_FLOOR * norm(theirs.values()) or math.nan
    for name in sorted({*ours, *theirs}):
        found, expected = ours.get(name, zero), theirs.get(name, zero)
        fits = found.shape == expected.shape or name not in ours or name not in theirs
        errors[name] = norm([found - expected]) / (norm([expected]) + floor) if fits else math.inf
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    note = f"{len(errors)} tensors" + (f", most in {worst}" if errors[worst] else "")
    return Check("gradients", against, errors[worst], _GRADIENT_TOLERANCE[device], note)


def compare_captions(name: str, against: str, captions: Captions, nudged: Callable[[], Captions] | None) -> Check:
    """Counts the clips that differ. Rounding can break a tie between two words either way, but not after a nudge too.

    `nudged` nudges the weights of both sides alike, and captions again.
    """
    first = differing = _differing(captions)
    for _ in range(_NUDGES):
        if differing and nudged is not None:
            differing = differing & _differing(nudged())
    ours, theirs = captions
    note = f"{len(theirs)} clips, {len(set(theirs))} distinct"
    if ties := len(first - differing):
        note += f", {ties} tied"
    if differing:
        note += f", {ours[min(differing)]!a:.50} for {theirs[min(differing)]!a:.50}"
    return Check(name, against, len(differing), 0, note)


@torch.no_grad()
def nudge(weights: Iterable[Tensor], random: torch.Generator) -> None:
    """Change each weight by far more than rounding does, and by too little to change what the model knows."""
    for each in weights:
        if each.is_floating_point():
            each.mul_(1 + _NUDGE * torch.randn(each.shape, generator=random).to(each.device))


def _differing(captions: Captions) -> set[int]:
    return {place for place, (ours, theirs) in enumerate(zip(*captions, strict=True)) if ours != theirs}

"""What the checks start from: upstream's pinned commit, a few clips, and the model as `mams train` would begin it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from mams_patches.backbone import Backbone
from mams_patches.data.manifest import Clip, read_manifest, save_feature_file
from mams_patches.data.video import write_video
from mams_patches.errors import UserError
from mams_patches.models.captioner import Captioner
from mams_patches.models.weights import MAMS_PREFIX, read_weights, save_weights
from mams_patches.training.run import Run
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.training.settings import TrainSettings
from mams_patches.upstream.checkouts import GitError, find_checkout, git, upstream
from mams_patches.upstream.recording import Recorded
from mams_tools.demo.videos import draw_video

CLIPS, BATCH = 4, 2
_MEDIA = (".mp4", ".png", ".jpg")  # A partial clone may lack these, and `git archive` then fails.
_FEATURE_WIDTH = 1024  # of the published features


def export_pinned(name: str, checkout: Path | None, target: Path) -> Path:
    """From git's objects, which no edit of the working tree reaches."""
    found, commit = find_checkout(name, checkout), upstream(name).commit
    try:
        for path in os.fsdecode(git(found, "ls-tree", "-r", "-z", "--name-only", commit)).split("\0"):
            if path and not path.endswith(_MEDIA):
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                (target / path).write_bytes(git(found, "cat-file", "blob", f"{commit}:{path}"))
    except GitError as error:
        raise UserError(
            f"cannot read upstream's commit {commit} from {found} ({error}); "
            f"use a git checkout, which `mams fetch {name} --checkout DIR` makes"
        ) from None
    return target


def captioned_clips(manifest: Path) -> list[Clip]:
    """The training clips, or those of any split where there are none."""
    captioned = [clip for clip in read_manifest(manifest) if clip.captions]
    clips = [clip for clip in captioned if clip.split == "train"] or captioned
    if len(clips) < BATCH:
        raise UserError(f"the checks need {BATCH} clips with captions, and {manifest} gives {len(clips)}; add some")
    return clips


def generate_clips(backbone: Backbone[Any], settings: TrainSettings, folder: Path) -> list[Clip]:
    """They differ in length and in the length of their captions, so that a batch has padding."""
    random, clips = np.random.default_rng(0), []
    for number in range(CLIPS):
        pixels, caption = draw_video(2 + 3 * number, random)
        clip = Clip(f"clip{number}", "train", (caption,))
        if backbone.reads == "features":
            shape = (max(settings.frames - number, 1), getattr(settings, "feature_width", None) or _FEATURE_WIDTH)
            save_feature_file(file := folder / f"{clip.id}.npy", random.normal(size=shape).astype(np.float32))
            clips.append(replace(clip, features=file))
        else:
            write_video(file := folder / f"{clip.id}.mkv", pixels, 4)
            clips.append(replace(clip, video=file))
    return clips


def without_mams(run: Run) -> Run:
    """A run that starts from only the large model, if its weights were trained with MAMS."""
    if run.weights is None or not Path(run.weights).is_file():
        return run
    stored: dict[str, Any] = read_weights(Path(run.weights))
    state = stored.get("model", stored)
    large = {name: tensor for name, tensor in state.items() if not name.startswith(MAMS_PREFIX)}
    if len(large) == len(state):
        return run
    save_weights(large, file := run.folder / "large.safetensors")
    return replace(run, weights=str(file))


@torch.no_grad()
def roughen(model: torch.nn.Module) -> None:
    """A new model has layers of zeros, which would hide a change, and hardly looks at its video."""
    random = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.02
        weight.add_(spread * torch.randn(weight.shape, generator=random).to(weight.device))


def with_starting_model(
    backbone: Backbone[Any],
    run: Run,
    clips: Sequence[Clip],
    checkout: Path | None,
    use: Callable[[Captioner], None],
) -> None:
    """Start training, so that any `--weights` load as they do there, and `use` the model in place of the first step."""

    class Interrupting(RunTrainer):
        def engage(self, captioner: Any, *args: Any, **kwargs: Any) -> NoReturn:
            use(captioner)
            raise Recorded

    run.work.mkdir()
    backbone.export(run, clips)
    trainer = Interrupting(run, backbone.settings(run), clips, ())
    with contextlib.suppress(Recorded), trainer.in_charge():
        backbone.train(run, clips, checkout, trainer)

"""Runs mPLUG-2's caption script, patched or not, and records it for `mams regress`.

The unpatched script builds its whole model, and checkpoints activations in its own way.
"""

import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mams_patches.data.video import write_video
from mams_patches.files import write_json, write_json_lines
from mams_patches.hooks import Hooks
from mams_patches.models.weights import read_weights
from mams_patches.mplug2 import compat, configuration, data
from mams_patches.mplug2.backbone import BACKBONE, SCRIPT
from mams_patches.mplug2.clip import random_clip
from mams_patches.upstream.recording import Recorded, Recording, Regression, Trial, become_script
from mams_patches.upstream.script import Original

# Upstream builds a fusion encoder that captioning never runs.
_UNUSED_FUSION = {"fusion_layers": 1, "num_hidden_layers": 1}


def record(trial: Trial, recording: Recording) -> None:
    assert trial.checkout is not None
    work, settings = trial.run.work, BACKBONE.settings(trial.run)
    data.export_clips(work, trial.clips)
    for number, clip in enumerate(trial.clips):
        write_video(work / f"{number}.mp4", BACKBONE.reader(settings).read(clip), 8)
    tests = ({"video_id": str(number), "golden_captions": clip.captions} for number, clip in enumerate(trial.clips))
    write_json_lines(work / "test.jsonl", tests)
    torch.save({"model": read_weights(trial.weights)}, work / "start.pth")

    config = configuration.write_config(work, settings, trial.run.assets, work / data.ANNOTATIONS, 1)
    config["test_file"], config["schedular"]["warmup_epochs"] = str(work / "test.jsonl"), 1
    compat.dump_yaml(config, (work / configuration.CONFIG).open("w", encoding="utf-8"))
    bert = Path(config["bert_config"])
    write_json(bert, json.loads(bert.read_bytes()) | _UNUSED_FUSION)
    options = {
        "config": work / configuration.CONFIG,
        "checkpoint": work / "start.pth",
        "output_dir": work / "out",
        "accum_steps": 1,
        "mams-decoder": "upstream",
    }
    arguments = configuration.script_arguments(config, settings, options)
    record_script(trial.checkout, arguments, recording, vision_layers=settings.vision_layers)


def record_script(
    checkout: Path,
    arguments: Sequence[str],
    recording: Recording,
    *,
    vision_layers: int | None = None,
    shims: bool = True,
) -> None:
    """Given `vision_layers`, the unpatched script reads no CLIP or BERT. It needs no `shims` on transformers 4."""
    path, hooks = checkout / SCRIPT, Hooks()
    source, is_patched = become_script(path, checkout, [*arguments, "--mams-workers=0"])
    script: dict[str, Any] = {"__name__": "__main__", "__file__": str(path)}
    if not is_patched:
        compat.provide_packages(hooks)
        if shims:
            compat.restore_old_interface(hooks)
        compat.run_anywhere(hooks)
        data.stop_retrying(hooks)
        if vision_layers is not None:
            _build_at_random(hooks, vision_layers)
    main_block = source.index("if __name__ ==")
    exec(compile(source[:main_block], path, "exec"), script)

    def create_two_optimizer(original: Original, options: Any, model: Any) -> Any:
        def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            recording.rates.append(optimizer.param_groups[0]["lr"])
            recording.note_gradients(model)
            if recording.brief:  # The script has captioned before it trains.
                raise Recorded

        if not recording.brief:
            recording.initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        torch.backends.cudnn.benchmark = False  # It would choose kernels by their speed on the day.
        recording.watch_losses(model)
        optimizer = original(options, model)
        optimizer.register_step_pre_hook(before_step)
        return optimizer

    def create_loader(original: Original, *args: Any, **options: Any) -> Any:
        """Upstream would start 16 workers, each with random numbers of its own."""
        return original(*args, **{**options, "num_workers": [0, 0]})

    def train(original: Original, *args: Any, **options: Any) -> Any:
        torch.manual_seed(args[4])  # by epoch; building fewer layers draws fewer numbers
        return original(*args, **options)

    def save_result(original: Original, rows: Any, *args: Any) -> Any:
        recording.captions = [row["pred_caption"] for row in rows]
        return original(rows, *args)

    for wrapper in (create_two_optimizer, create_loader, train, save_result):
        hooks.wrap(script, wrapper.__name__, wrapper)
    exec(source[main_block:], script)


def _build_at_random(hooks: Hooks, vision_layers: int) -> None:
    """The checkpoint then replaces every weight that captioning uses."""

    def load_clip(model_path: str, *, jit: bool, **options: Any) -> tuple[Any, None]:
        return random_clip(vision_layers, **options), None

    def load_bert(kind: Any, source: str, *, config: Any, **options: Any) -> Any:
        return kind(config, **options)

    hooks.replace(importlib.import_module("models.clip_video"), "load", load_clip)
    base = importlib.import_module("models.modeling_mplug2").BertPreTrainedModel
    hooks.replace(base, "from_pretrained", classmethod(load_bert))


REGRESSION = Regression(record)

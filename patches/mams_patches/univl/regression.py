"""Runs UniVL's caption script, patched or not, and records it for `mams regress`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mams_patches.hooks import Hooks
from mams_patches.univl import compat
from mams_patches.univl.backbone import BACKBONE, SCRIPT
from mams_patches.upstream.recording import Recording, Regression, Trial, become_script


def record(trial: Trial, recording: Recording) -> None:
    assert trial.checkout is not None
    run = replace(trial.run, weights=str(trial.weights))
    BACKBONE.export(run, trial.clips)
    record_script(trial.checkout, [*BACKBONE.training_arguments(run, 1), "--mams-decoder=upstream"], recording)


def record_script(checkout: Path, arguments: Sequence[str], recording: Recording) -> None:
    path, hooks = checkout / SCRIPT, Hooks()
    source, is_patched = become_script(path, checkout, arguments)
    script: dict[str, Any] = {"__name__": "script", "__file__": str(path)}
    if not is_patched:
        compat.prepare_imports(hooks)
    exec(compile(source, path, "exec"), script)
    if not is_patched:
        compat.count_ranks_as_gpus(hooks, script)

    models = recording.watch_script(hooks, script, "init_model", "BertAdam")
    if recording.brief:  # The script ends by captioning with its best checkpoint, and after one epoch it has none.
        hooks.replace(script, "save_model", lambda *args, **kwargs: None)
        hooks.replace(script, "load_model", lambda *args, **kwargs: models[0])
    script["main"]()
    recording.captions = Path(models[0].task_config.output_dir, "hyp.txt").read_text(encoding="utf-8").splitlines()


REGRESSION = Regression(record)

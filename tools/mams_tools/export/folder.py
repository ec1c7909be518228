"""The exported folder. It is a run with one checkpoint, and with nothing that points to the machine it came from."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from mams_patches.backbone import describe_backbone
from mams_patches.errors import UserError
from mams_patches.files import failures_at, write_json, write_text
from mams_patches.training.checkpoints import WEIGHTS, Checkpoint, chosen_checkpoint, is_finished, new_checkpoint
from mams_patches.training.run import EXPORTED, Run
from mams_tools.export.card import model_card

_FORMAT = 1


def export(run: Run, out: Path) -> dict[str, Any]:
    """`out` appears whole, or not at all."""
    if not is_finished(run):
        raise UserError(f"{run.folder} has not finished; go on with `mams train --resume --out {run.folder}`")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is never overwritten; give another --out")
    backbone, checkpoint, out = describe_backbone(run.backbone), chosen_checkpoint(run), out.resolve()
    if out.is_relative_to(run.assets) or out.is_relative_to(run.checkpoints):
        raise UserError(f"{out} is among the run's own files; give another --out")
    backbone.verify_assets(run)
    checkpoint.verify()  # The copies get new checksums, which would vouch for a damaged file.
    out.parent.mkdir(parents=True, exist_ok=True)
    with failures_at(out), tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as temporary:
        draft = replace(run, folder=Path(temporary, "model"), manifests=[], weights=_without_folder(run.weights))
        shutil.copytree(run.assets, draft.assets)
        settings = run.settings | backbone.bundle(backbone.settings(run), draft.assets)
        draft = replace(draft, settings={name: _without_folder(value) for name, value in settings.items()})
        draft.with_checksums().save()
        _copy_for_captioning(checkpoint, draft)
        write_json(draft.folder / "config.json", {"format": _FORMAT, "model_type": EXPORTED})
        write_text(draft.folder / "README.md", model_card(draft, run.folder / "metrics", checkpoint.step))
        draft.folder.rename(out)
    return {"folder": str(out), "bytes": sum(path.stat().st_size for path in out.rglob("*") if path.is_file())}


def _copy_for_captioning(checkpoint: Checkpoint, draft: Run) -> None:
    with new_checkpoint(draft, checkpoint.step, checkpoint.val_score, final=True) as folder:
        shutil.copyfile(checkpoint.weights, folder / WEIGHTS)


def _without_folder(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() and "\n" not in value else value

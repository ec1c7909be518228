"""The exported folder. It is a run with one checkpoint, and with nothing that points to the machine it came from."""

import json
import re
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

from mams_patches.backbone import Backbone, describe_backbone
from mams_patches.errors import UserError
from mams_patches.files import EXPORTED, failures_at, read_record, write_json, write_text
from mams_patches.models.text import FROM_CAPTIONS, SPELLING, VOCABULARY, Spelling
from mams_patches.scoring import METRICS
from mams_patches.training.checkpoints import WEIGHTS, Checkpoint, chosen_checkpoint, is_finished, new_checkpoint
from mams_patches.training.run import Run
from mams_tools.evaluate.evaluation import METRICS_FORMAT

_FORMAT = 1
_TEXT = ("prompt", "missing_transcript")  # settings that may look like a path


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
        for name in _asset_names(backbone, run):
            (draft.assets / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(run.assets / name, draft.assets / name)
        settings = {key: value if key in _TEXT else _without_folder(value) for key, value in run.settings.items()}
        draft = replace(draft, settings=settings | backbone.bundle(run, draft.assets))
        draft.with_checksums().save()
        _copy_for_captioning(checkpoint, draft)
        write_json(draft.folder / "config.json", {"format": _FORMAT, "model_type": EXPORTED})
        write_text(draft.folder / "README.md", _model_card(draft, run.folder / "metrics", checkpoint.step))
        from_captions = _made_from_captions(draft)
        draft.folder.rename(out)
    sizes = {path.relative_to(out).as_posix(): path.stat().st_size for path in sorted(out.rglob("*")) if path.is_file()}
    return {"folder": str(out), "bytes": sum(sizes.values()), "files": list(sizes), "from_captions": from_captions}


def _asset_names(backbone: Backbone[Any], run: Run) -> list[Path]:
    """By name, since the folder may also hold notes, or what a run that this one started from had there."""
    names = [Path(name) for name in backbone.asset_files(backbone.settings(run))]
    spellings = (name.with_name(SPELLING) for name in names if name.name == VOCABULARY)
    return [*names, *(name for name in spellings if (run.assets / name).is_file())]


def _made_from_captions(run: Run) -> list[str]:
    """The files that show words of the training captions to whoever gets the export."""
    # A backbone without this setting makes its vocabulary exactly when it starts from scratch.
    source = run.settings.get("vocabulary", run.settings["from_scratch"] and FROM_CAPTIONS)
    files = list(run.assets.rglob(SPELLING))
    for vocabulary in run.assets.rglob(VOCABULARY):
        if source == FROM_CAPTIONS or (Spelling.read(vocabulary.parent) or Spelling()).exact:
            files.append(vocabulary)
    return sorted(file.relative_to(run.folder).as_posix() for file in files)


def _copy_for_captioning(checkpoint: Checkpoint, draft: Run) -> None:
    with new_checkpoint(draft, checkpoint.step, checkpoint.val_score, final=True) as folder:
        shutil.copyfile(checkpoint.weights, folder / WEIGHTS)


def _without_folder(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() and "\n" not in value else value


def _model_card(run: Run, metrics: Path, step: int) -> str:
    """It states only what the run recorded."""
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

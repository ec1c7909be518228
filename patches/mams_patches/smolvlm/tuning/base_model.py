"""The published model that a run's adapters belong to. The run stores its name and a checksum, not its weights."""

import hashlib
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json
from mams_patches.models.hub import model_folder, read_model_json
from mams_patches.smolvlm.pretrained import MODEL_FILES

_FORMAT = 1
RECORD = "base_model.json"


def record_base_model(name: str, assets: Path) -> Path:
    """Returns the model's folder."""
    if (kind := read_model_json(model_folder(name, (), "--weights") / "config.json").get("model_type")) != "smolvlm":
        raise UserError(f"{name} is a {kind} model; the smolvlm backbone needs a SmolVLM one")
    folder = model_folder(name, MODEL_FILES, "--weights")
    write_json(assets / RECORD, {"format": _FORMAT, "name": name, "sha256": checksum(folder)})
    return folder


def find_base_model(name: str, assets: Path) -> tuple[Path, str]:
    """Its folder and checksum."""
    folder, expected = model_folder(located(name, assets), MODEL_FILES), read_record(assets / RECORD, _FORMAT)["sha256"]
    if checksum(folder) != expected:
        raise UserError(f"{name} no longer has the weights that {assets.parent} was trained on; restore them")
    return folder, expected


def located(name: str, assets: Path) -> str:
    """A model that came from a folder may have been copied into `assets`, under that folder's name."""
    if not Path(name).is_absolute():
        return name
    for folder in (assets / Path(name).name, Path(name)):
        if folder.is_dir():
            return str(folder)
    raise UserError(f"{assets.parent} needs the model that was in {name}; put that folder back, or into {assets}")


def checksum(folder: Path) -> str:
    digests = []
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()

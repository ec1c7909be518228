"""The published model that a run's adapters belong to. The run stores its name and a checksum, not its weights."""

import hashlib
import shutil
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.files import read_record, sha256, write_json
from mams_patches.models.hub import model_folder, read_model_json
from mams_patches.smolvlm.model import MODEL_FILES

_FORMAT = 1
RECORD = "base_model.json"
_IN_ASSETS = "assets:"


def record_base_model(name: str, assets: Path) -> Path:
    """Returns the model's folder."""
    if (kind := read_model_json(model_folder(name, (), "--weights") / "config.json").get("model_type")) != "smolvlm":
        raise UserError(f"{name} is a {kind} model; the smolvlm backbone needs a SmolVLM one")
    folder = model_folder(name, MODEL_FILES, "--weights")
    write_json(assets / RECORD, {"format": _FORMAT, "sha256": checksum(folder)})
    return folder


def find_base_model(name: str, assets: Path) -> tuple[Path, str]:
    """Its folder and checksum."""
    folder, expected = model_folder(located(name, assets), MODEL_FILES), read_record(assets / RECORD, _FORMAT)["sha256"]
    if checksum(folder) != expected:
        raise UserError(f"{name} no longer has the weights that {assets.parent} was trained on; restore them")
    return folder, expected


def located(name: str, assets: Path) -> str:
    """The folder or hub name that a setting stands for."""
    if name.startswith(_IN_ASSETS):
        name = str(assets.resolve() / name.removeprefix(_IN_ASSETS))
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"{assets.parent} needs the model that was in {name}; put that folder back")
    return name


def bundled(name: str, assets: Path, role: str) -> str:
    """Copies a model that came from a folder into `assets`, and returns its name there."""
    if not Path(name).is_absolute():
        return name
    folder = Path(located(name, assets))
    (assets / role).mkdir(exist_ok=True)
    for path in (*folder.glob("*.json"), *folder.glob("*.safetensors")):
        shutil.copyfile(path, assets / role / path.name)
    return _IN_ASSETS + role


def checksum(folder: Path) -> str:
    digests = (bytes.fromhex(sha256(path)) for path in sorted(folder.glob("*.safetensors")))
    return hashlib.sha256(b"".join(digests)).hexdigest()

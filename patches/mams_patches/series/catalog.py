"""The backbones that need a checkout: those whose package holds an `upstream.json`."""

import json
from dataclasses import dataclass
from pathlib import Path

import mams_patches
from mams_patches.errors import UserError

BACKBONES = Path(mams_patches.__file__).resolve().parent


@dataclass(frozen=True)
class Upstream:
    name: str
    folder: str
    url: str
    commit: str


def upstream_names() -> list[str]:
    return sorted(path.parent.name for path in BACKBONES.glob("*/upstream.json"))


def upstream(name: str) -> Upstream:
    names = upstream_names()
    if name not in names:
        raise UserError(f"'{name}' is not a backbone with a checkout; choose one of {', '.join(names)}.")
    return Upstream(name, **json.loads((BACKBONES / name / "upstream.json").read_bytes()))


def series_folder(name: str) -> Path:
    return BACKBONES / upstream(name).name / "series"

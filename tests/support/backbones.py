"""The smallest model of each backbone, from tests/NAME/micro.json, for the tests that every backbone must pass."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from mams_patches.errors import UserError
from mams_patches.upstream.checkouts import find_checkout, upstream_names

TESTS = Path(__file__).resolve().parents[1]
NAMES = sorted(path.parent.name for path in TESTS.glob("*/micro.json"))
NO_CHECKOUT = "no checkout of "


@dataclass(frozen=True)
class Micro:
    name: str
    data: str
    """The `kind` of `make_manifest`."""
    settings: dict
    """Added to the tiny recipe. Dropout stays on."""
    without_dropout: dict
    """Added to those to switch off every source of noise in the model."""
    learnt: dict = field(default_factory=dict)
    """Added to `settings` for a run whose captions differ from clip to clip."""
    bench: dict = field(default_factory=dict)
    """Added to `settings` where the small module saves FLOPs only in the paper's proportions."""

    def arguments(self, **settings):
        assignments = (
            f"--set={key}={json.dumps(value).strip(chr(34))}" for key, value in (self.settings | settings).items()
        )
        return ["--backbone", self.name, "--size", "tiny", *assignments]


def micro(name):
    if name in upstream_names():
        checkout_or_skip(name)
    return Micro(name, **json.loads((TESTS / name / "micro.json").read_text()))


def checkout_or_skip(name):
    try:
        return find_checkout(name)
    except UserError:
        pytest.skip(f"{NO_CHECKOUT}{name}; run `mams fetch {name}`")


def pristine_copy(name, target):
    """An unpatched copy of the checkout, to work on."""
    from mams_patches.upstream.patching import revert_series

    shutil.copytree(checkout_or_skip(name), target, ignore=shutil.ignore_patterns(".git", "__pycache__"))
    revert_series(name, target)
    return target

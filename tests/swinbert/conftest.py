import pytest

from mams_patches.data.manifest import read_manifest
from mams_patches.upstream.patching import apply_series
from support.backbones import micro, pristine_copy


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A patched copy."""
    copy = pristine_copy("swinbert", tmp_path_factory.mktemp("swinbert") / "SwinBERT")
    apply_series("swinbert", copy)
    return copy


@pytest.fixture(scope="session")
def clips(manifests):
    return read_manifest(manifests("videos"))


@pytest.fixture(scope="session")
def trained(mams, manifests, checkout, tmp_path_factory):
    """A run with two BERT layers and four tokens a slot, trained until its captions differ."""
    out = tmp_path_factory.mktemp("swinbert-run") / "run"
    arguments = micro("swinbert").arguments(resolution=64, layers=2, steps=70)
    mams(
        "train",
        *arguments,
        "--method=mams-learned",
        "--data",
        manifests("videos"),
        "--checkout",
        checkout,
        "--out",
        out,
        forked=True,
    )
    return out

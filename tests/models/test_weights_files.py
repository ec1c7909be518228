import argparse
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from mams_patches.errors import UserError
from mams_patches.models.hub import TRANSFORMERS
from mams_patches.models.weights import read_weights
from support.saved import source_of

RELEASED_RUN = Path(__file__).parents[1] / "release/0.1/runs/univl"


@pytest.mark.parametrize("numpy_core", [b"numpy._core", b"numpy.core"])
def test_arguments_and_numpy_scalars_beside_the_tensors_are_read(tmp_path, numpy_core):
    numbers = {"best": np.float64(0.5), "step": np.int64(7), "done": np.bool_(True), "name": np.str_("a")}
    content = {"weight": torch.ones(2), "args": argparse.Namespace(rate=np.float32(1)), "meta": numbers}
    torch.save(content, tmp_path / "new.pth")
    with zipfile.ZipFile(tmp_path / "new.pth") as new, zipfile.ZipFile(tmp_path / "model.pth", "w") as edited:
        for name in new.namelist():
            edited.writestr(name, new.read(name).replace(b"numpy._core", numpy_core))
    allowed = set(torch.serialization.get_safe_globals())
    state = read_weights(tmp_path / "model.pth")
    assert (state.keys(), state["weight"].tolist(), state["meta"]) == ({"weight", "meta"}, [1, 1], numbers)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_any_other_class_is_named_and_never_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return zipfile.ZipFile, (str(tmp_path / "made"), "w")

    torch.save({"weight": torch.ones(2), "extra": Marker()}, tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"holds more than tensors: a zipfile\.ZipFile,"):
        read_weights(tmp_path / "model.pth")
    assert not (tmp_path / "made").exists()


def test_the_transformers_that_is_checked_for_is_the_one_that_pip_installs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert TRANSFORMERS in [each.partition(",")[0] for each in project["dependencies"]]


def test_a_model_that_is_no_scripts_checkpoint_is_refused(tmp_path):
    torch.save({"state_dict": {"backbone.norm.bias": torch.ones(1)}}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="is no captioning checkpoint of"):
        source_of(tmp_path / "other.pth")
    with pytest.raises(UserError, match="give the run's folder"):
        source_of(next(RELEASED_RUN.glob("checkpoints/*/model.safetensors")))
    with pytest.raises(UserError, match="leave out --set"):
        source_of(RELEASED_RUN, frames=4)

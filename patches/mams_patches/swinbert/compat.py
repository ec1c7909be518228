"""What SwinBERT's scripts need in order to start on today's stack. None of it changes a result."""

import functools
import importlib
import io
import math
import os
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks, is_installed
from mams_patches.scoring.scores import coco_scores
from mams_patches.upstream.script import run_on_any_device
from mams_patches.upstream.stand_ins import provide_apex, provide_download_clients, refuse_downloads

# Imported on the way to captioning and never called there. The engines import the real DeepSpeed and fairscale.
_UNUSED = (
    *("azureml", "azureml.core", "deepspeed", "deprecated", "ete3", "fairscale", "fairscale.nn", "future"),
    *("future.utils", "matplotlib", "matplotlib.pyplot", "progressbar", "psutil", "scipy", "scipy.misc", "skimage"),
    *("skimage.transform", "torchvision", "torchvision.transforms", "yapf", "yapf.yapflib", "yapf.yapflib.yapf_api"),
)
_OPEN_MPI = {"RANK": "RANK", "WORLD_SIZE": "SIZE", "LOCAL_RANK": "LOCAL_RANK", "LOCAL_WORLD_SIZE": "LOCAL_SIZE"}
_NOISE = (
    "`torch.jit.script` is deprecated",
    "invalid escape sequence",
    "torch.meshgrid: in an upcoming release",
    r"Detected call of `lr_scheduler.step\(\)` before",  # An engine may step an optimiser of its own.
    "'pin_memory' argument is set as true",
)


def stand_ins(hooks: Hooks) -> Hooks:
    """Call before a script imports anything of SwinBERT's, and close the result once it has.

    Upstream's modules keep what they imported, and all other code finds the real packages again.
    """
    run_on_any_device(hooks)
    _read_open_mpi(hooks)
    hooks.replace(ImageFile, "LOAD_TRUNCATED_IMAGES", ImageFile.LOAD_TRUNCATED_IMAGES)  # Upstream sets it at import.
    hooks.enter_context(warnings.catch_warnings())
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)

    imports = Hooks()
    provide_scorers(imports)
    provide_apex(imports)
    provide_download_clients(imports)
    for name in _UNUSED:
        imports.provide_unused(name)
    if not is_installed("cv2"):
        imports.provide_unused("cv2", imdecode=_decode_image, IMREAD_COLOR=1)
    imports.provide("fairscale.nn.misc", checkpoint_wrapper=_checkpoint_blocks)
    imports.provide("tensorboardX", SummaryWriter=SummaryWriter)
    telemetry = SimpleNamespace(log=lambda name, value: None)
    imports.provide("azureml.core.run", Run=SimpleNamespace(get_context=lambda: telemetry))
    # Video Swin takes two layers from the bundled timm, whose own __init__ would import all of its models.
    source = Path(next(iter(importlib.import_module("src").__path__)))
    for package in ("timm", "timm.models"):
        imports.provide(f"src.{package}").__path__ = [str(source.joinpath(*package.split(".")))]
    return imports


def mend_modules(hooks: Hooks) -> None:
    """Call once a script has imported its modules, while the stand-ins are still there."""
    refuse_downloads(hooks, importlib.import_module("src.layers.bert.file_utils"))
    for name in ("tsv_file", "tsv_file_ops"):
        hooks.replace(importlib.import_module(f"src.utils.{name}"), "exclusive_open_to_read", _open_data)
    # It seeds `random` with a datetime, which Python no longer accepts.
    hooks.replace(importlib.import_module("src.datasets.data_sampler"), "datetime", SimpleNamespace(now=time.time))


def keep_on_device(hooks: Hooks, device: torch.device) -> None:
    """The model calls `.cuda()` on its learnable mask."""
    if device.type != "cuda":
        hooks.replace(torch.Tensor, "cuda", lambda tensor: tensor.to(device))


class Overridden:
    """A module with a few members changed, for one file of upstream's and for no other code."""

    def __init__(self, module: Any, **members: Any) -> None:
        vars(self).update(members, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _read_open_mpi(hooks: Hooks) -> None:
    """The scripts can be started by mpirun, whose variables torch does not read."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "RANK" not in os.environ and not distributed.is_initialized():
        place = {ours: os.environ[f"OMPI_COMM_WORLD_{theirs}"] for ours, theirs in _OPEN_MPI.items()}
        for name, value in {**place, "MASTER_ADDR": "localhost", "MASTER_PORT": "12345"}.items():
            hooks.set(os.environ, name, os.environ.get(name, value))


def _checkpoint_blocks(swin: nn.Module, offload_to_cpu: bool) -> nn.Module:
    """fairscale's checkpoint is re-entrant, which DDP refuses, and it holds all of Swin's activations at once."""
    for stage in swin.get_submodule("backbone.layers").children():
        for block in stage.get_submodule("blocks").children():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return swin


def _decode_image(encoded: np.ndarray, mode: int) -> np.ndarray | None:
    """OpenCV's `imdecode`: BGR, or None for anything but an image."""
    try:
        return np.asarray(Image.open(io.BytesIO(encoded.tobytes())).convert("RGB"))[:, :, ::-1]
    except OSError:
        return None


def _open_data(name: str, mode: str = "r") -> IO[str]:
    """Upstream leaves a lock file in /tmp for each file, and tries a missing one for 45 seconds."""
    try:
        return Path(name).open(mode, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot open {name}: {error.strerror}; upstream's prepro scripts write it") from None


class COCOEvalCap:
    """Scores from 0 to 1. It has no SPICE, and leaves out a metric that cannot be computed."""

    def __init__(self, references: Any, results: Any, document_frequencies: str) -> None:
        self.references, self.results = references, results
        self.params = {"image_id": references.getImgIds()}
        self.eval: dict[str, float] = {}

    def evaluate(self) -> None:
        keys = self.params["image_id"]
        captions = [self.results.imgToAnns[key][0]["caption"] for key in keys]
        references = [[each["caption"] for each in self.references.imgToAnns[key]] for key in keys]
        scores = coco_scores(captions, references, "ptb")
        self.eval = {name: value for name, value in scores.items() if not math.isnan(value)}


def provide_scorers(hooks: Hooks) -> None:
    """Those that exist only in upstream's Docker image, on pycocotools and pycocoevalcap."""
    importlib.import_module("src.evalcap")
    members: dict[str, dict[str, Any]] = {
        "coco_caption.pycocotools.coco": {"COCO": importlib.import_module("pycocotools.coco").COCO},
        "coco_caption.pycocoevalcap.eval": {"COCOEvalCap": COCOEvalCap},
        # These two serve self-critical training, which the scripts never reach.
        "coco_caption.pycocoevalcap.meteor.meteor": {},
        "cider.pyciderevalcap.ciderD.ciderD": {},
    }
    parents = {name.rsplit(".", cut)[0] for name in members for cut in range(1, name.count(".") + 1)}
    for name in (*sorted(parents), *members):
        hooks.provide_unused(f"src.evalcap.{name}", **members.get(name, {}))

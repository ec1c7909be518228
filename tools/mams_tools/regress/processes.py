"""Recording a model in a process of its own, which no hook of this process and no other recording has touched."""

import contextlib
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mams_patches.errors import TrainingError
from mams_patches.launch import settle_child
from mams_patches.upstream.recording import Recorded, Recording

log = logging.getLogger(__name__)
_LIBRARIES = ["torch._dynamo", "torch.utils.tensorboard", "transformers.modeling_utils"]
_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE")
_LINES_SHOWN = 20


def record(function: Callable[..., None], *arguments: Any, brief: bool = False, fresh: bool = False) -> Recording:
    """What `function(*arguments, recording)` puts into the recording.

    The processes are forked from one that has only imported libraries, unless they must be `fresh`, as CUDA's must.
    """
    context: Any = multiprocessing.get_context("spawn" if fresh or torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        task = (folder, torch.get_num_threads(), _environment(), function, arguments, brief)
        process = context.Process(target=_main, args=task)
        (folder / "output").touch()
        process.start()
        try:
            process.join()
        finally:
            process.kill()
            process.join()
        if process.exitcode:
            lines = (folder / "output").read_text(encoding="utf-8", errors="replace").strip().splitlines()
            log.error("%s", "\n".join(lines[-_LINES_SHOWN:]))
            cause = lines[-1] if lines and process.exitcode > 0 else "it may have run out of memory"
            raise TrainingError(f"a recording ended with status {process.exitcode}: {cause}")
        return Recording(**torch.load(folder / "recording.pt", weights_only=True))


def _environment() -> dict[str, str]:
    """One rank on one GPU. Without Java on the path, a script's METEOR does not spend ten seconds starting."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    kept = {name: value for name, value in os.environ.items() if name not in _LAUNCHERS}
    return kept | {"CUDA_VISIBLE_DEVICES": gpu, "PATH": "", "JAVA_HOME": ""}


def _main(
    folder: Path, threads: int, environment: dict[str, str], function: Callable[..., None], arguments: Any, brief: bool
) -> None:
    settle_child(threads, os.open(folder / "output", os.O_WRONLY))
    os.environ.clear()
    os.environ.update(environment)
    recording = Recording(brief)
    with contextlib.suppress(Recorded):
        function(*arguments, recording)
    torch.save(vars(recording), folder / "recording.pt")

"""What UniVL's caption script needs in order to start on today's stack. None of it changes a result."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from mams_patches import ranks
from mams_patches.hooks import Hooks, is_installed
from mams_patches.scoring.scores import coco_scores
from mams_patches.upstream.script import run_on_any_device
from mams_patches.upstream.stand_ins import provide_download_clients, refuse_downloads


class NLGEval:
    """nlg-eval's overlap metrics: pycocoevalcap's scorers without PTB tokenisation, from 0 to 1."""

    def __init__(self, **options: Any) -> None:
        """Upstream's options turn off the embedding metrics, which this class does not have."""

    def compute_metrics(self, ref_list: Sequence[Sequence[str]], hyp_list: Sequence[str]) -> dict[str, float]:
        """`ref_list[k][i]` is the k-th reference of `hyp_list[i]`."""
        return coco_scores(hyp_list, list(zip(*ref_list, strict=True)), "none")


def prepare_imports(hooks: Hooks) -> None:
    """Call before the script imports anything of UniVL's."""
    run_on_any_device(hooks)
    hooks.set(np, "float", float)
    if not is_installed("nlgeval"):
        hooks.provide("nlgeval", NLGEval=NLGEval)
    provide_download_clients(hooks)
    refuse_downloads(hooks, importlib.import_module("modules.file_utils"))


def count_ranks_as_gpus(hooks: Hooks, script: dict[str, Any], *, always: bool = False) -> None:
    """The script divides its batch by the number of GPUs that it can see, which is 0 on a CPU."""

    def init_device(original: Callable[..., Any], *args: Any) -> tuple[torch.device, int]:
        has_gpu = torch.cuda.is_available()  # Asked first, because it can consult `device_count`.
        with Hooks() as counting:
            if always or not has_gpu:
                counting.replace(torch.cuda, "device_count", ranks.world_size)
            device, count = original(*args)
        return (device if has_gpu else torch.device("cpu")), count

    hooks.wrap(script, "init_device", init_device)

"""Counting the parameters and activations of the paper-size models, with upstream's code and without a GPU.

`python -m mams_tools.reproduce.memory.counting` writes counts.json again, after a recipe or a model has changed.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mams_patches import ranks
from mams_patches.backbone import BENCH_CAPTION, load_backbone
from mams_patches.data.manifest import Clip
from mams_patches.files import write_json
from mams_patches.models.text import build_vocabulary
from mams_patches.upstream.flags import METHOD_FIELDS
from mams_patches.upstream.patched_copy import checkout_for
from mams_tools.bench.meters import TensorMemory
from mams_tools.reproduce.catalog import catalog
from mams_tools.reproduce.memory import COUNTS, FORMAT, count_name, micro_batch
from mams_tools.reproduce.options import Options
from mams_tools.reproduce.study import Study
from mams_tools.train.creation import create_run
from mams_tools.train.planning import Request, make_plan

_BERT_WORDS = 30522
_LONGEST_CAPTION = " ".join([BENCH_CAPTION] * 10)
_ALL_LARGE = {"epsilon": 2.0}  # No margin reaches it.


class WithoutArithmetic(TorchDispatchMode):
    """Allocates the results of operations on large float tensors, and does not compute them.

    Pages that nothing touches cost neither time nor memory. Masks and indices stay real, as routing needs them.
    """

    def __init__(self, large: int = 100_000) -> None:
        super().__init__()
        self.large = large

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        is_large = any(each.is_floating_point() and each.numel() >= self.large for each in tensors)
        reads_values = torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
        if not is_large or reads_values or func.is_view or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            changes_shape = torch.Tag.inplace_view in func.tags or "out" in kwargs
            return func(*args, **kwargs) if changes_shape else args[0]
        shapes, options = tree_map_only(torch.Tensor, lambda each: _like(each, "meta"), (args, kwargs))
        options |= {"device": torch.device("meta")} if "device" in options else {}
        return tree_map_only(torch.Tensor, self._allocate, func(*shapes, **options))

    def _allocate(self, shape: torch.Tensor) -> torch.Tensor:
        result = _like(shape, "cpu")
        return result if result.is_floating_point() and result.numel() >= self.large else result.zero_()


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def costliest_batch(
    name: str, method: str, size: str, settings: Mapping[str, Any], folder: Path
) -> tuple[Request, list[Clip]]:
    """A run from random weights, and a micro-batch. Every video takes the large module, or both if the method can."""
    words = build_vocabulary([BENCH_CAPTION, "a video of"], _BERT_WORDS)
    words += [f"[spare{n}]" for n in range(_BERT_WORDS - len(words) if size == "paper" else 0)]
    (folder / "vocab.txt").write_text("\n".join(words))
    chosen = {**settings, "from_scratch": True, "cache_frames": False, "workers": 0, "vocabulary": str(folder)}
    chosen |= _ALL_LARGE if method == "mams" else {}
    request = Request(folder / "run", folder / "manifest.jsonl", name, method, size, settings=chosen)
    planned = make_plan(request).settings
    videos = micro_batch(planned)
    clip = load_backbone(name).bench_clip(planned, folder / "clip", np.random.default_rng(0))
    clips = [replace(clip, id=f"clip{n}", captions=(_LONGEST_CAPTION,)) for n in range(videos)]
    return replace(request, settings=chosen | {"eval_batch_size": videos}), clips


def count(
    name: str, method: str, size: str, settings: Mapping[str, Any], mode: contextlib.AbstractContextManager[Any]
) -> dict[str, int]:
    """Of the costliest micro-batch in fp32, run under `mode`."""
    backbone = load_backbone(name)
    with tempfile.TemporaryDirectory() as temporary:
        request, clips = costliest_batch(name, method, size, settings, Path(temporary))
        run = create_run(request, make_plan(request), clips, data_digest="")
        ranks.start_process_group()
        with mode, backbone.open(run, checkout_for(name, None)) as captioner:
            model, loaded = captioner.model.train(), next(iter(captioner.load(clips, with_captions=True)))
            for parameter in model.parameters():
                parameter.grad = torch.empty_like(parameter)  # The estimate counts gradients by the parameters.
            with TensorMemory() as memory:
                captioner.loss(loaded).backward()
            total = sum(each.numel() for each in model.parameters())
            shared = {each for key, each in model.named_parameters(remove_duplicate=False) if "mams." not in key}
    small = total - sum(each.numel() for each in shared)
    return {"parameters": total, "small_parameters": small, "bytes_per_video": memory.peak // len(clips)}


def paper_models() -> Iterator[tuple[str, tuple[str, str, str, dict[str, Any]]]]:
    """The name of each count that the tables and their controls need, and what to give `count` for it."""
    seen = set()
    for job in Study(Options(Path(), list(catalog().tables), "paper", controls=True)).jobs:
        plan = job.plan
        settings = {key: value for key, value in job.settings.items() if key not in METHOD_FIELDS}
        for method in ("mams", "mams-learned") if plan.mams else ("baseline",):
            if (name := count_name(plan.backbone, plan.settings.frames, method)) not in seen:
                seen.add(name)
                yield name, (plan.backbone, method, "paper", settings)


if __name__ == "__main__":
    counts = {name: count(*arguments, WithoutArithmetic()) for name, arguments in paper_models()}
    write_json(COUNTS, {"format": FORMAT, "counts": counts})

"""Reading and writing weights, and accounting for every tensor of a load."""

import argparse
import fnmatch
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from mams_core import Mams
from mams_patches.errors import UserError, lacks_memory
from mams_patches.files import atomic_path, reading

MAMS_PREFIX = "mams."
log = logging.getLogger(__name__)
_NUMPY_SCALAR: Any = np.float64(0).__reduce__()[0]
# What training scripts keep beside their weights. Building these runs none of the file's code.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    *((_NUMPY_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),  # NumPy 1 and 2
    np.dtype,
    *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]},
]


def save_weights(state: Mapping[str, Tensor], path: Path) -> None:
    """Write safetensors. A tied tensor is stored once; the metadata's `aliases` gives its other names."""
    first_names: dict[tuple[int, torch.Size], str] = {}
    owners = {
        name: first_names.setdefault((tensor.data_ptr(), tensor.shape), name) if tensor.numel() else name
        for name, tensor in state.items()
    }
    # Copies, because ZeRO keeps many parameters in one buffer.
    tensors = {
        name: state[name].detach().to("cpu", copy=True).contiguous() for name, owner in owners.items() if name == owner
    }
    aliases = {name: owner for name, owner in owners.items() if name != owner}
    with atomic_path(path) as partial:
        try:
            save_file(tensors, partial, metadata={"format": "pt", "aliases": json.dumps(aliases)})
        except SafetensorError as error:
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
            raise OSError(f"cannot write {path}: {error}") from error


def save_with_torch(value: object, path: Path) -> None:
    with atomic_path(path) as partial, partial.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            # torch reports a failed write as a mismatch of positions, with the real cause behind it.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read safetensors, or a torch checkpoint without running any code in it. Only tensors and dicts are kept."""
    with reading(path):
        if not path.is_file():
            raise UserError(f"{path}: no such weights file")
        path.open("rb").close()  # safetensors would hide why it cannot.
    try:
        if path.suffix != ".safetensors":
            callers = torch.serialization.get_safe_globals()  # The block would take these away as it ends.
            with torch.serialization.safe_globals([each for each in _PLAIN_DATA if each not in callers]):
                state = torch.load(path, map_location="cpu", weights_only=True)
        else:
            with safe_open(path, "pt") as stored:
                state = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
                aliases = json.loads((stored.metadata() or {}).get("aliases", "{}"))
            state.update({name: state[owner] for name, owner in aliases.items()})
    except Exception as error:  # The unpickler raises whatever the damaged bytes lead it to.
        if lacks_memory(error):
            raise
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{path} holds more than tensors: a {refused[1]}, and reading that could run code. "
                "If you trust the file, load it with torch.load(weights_only=False) and save only its tensors"
            ) from error
        raise UserError(f"{path} is damaged, or holds more than tensors ({type(error).__name__})") from error
    if not isinstance(state, dict):
        raise UserError(f"{path} holds a {type(state).__name__}, not named weights")
    for name in [name for name, value in state.items() if not isinstance(value, Tensor | dict)]:
        del state[name]
    return state


def account_for(
    model: nn.Module,
    state: Mapping[str, Tensor],
    source: object,
    *,
    may_lack: Sequence[str] = (),
    may_add: Sequence[str] = (),
    mams_apart: bool = False,
) -> None:
    """Report the tensors of `state` that are missing, unexpected or mis-shaped, and fail unless a pattern allows it.

    `mams_apart` leaves MAMS's own tensors, on both sides, to `restore_mams`.
    """
    expected: Mapping[str, Tensor] = model.state_dict()
    if mams_apart:
        expected, state = without_mams(expected), without_mams(state)
    missing = [name for name in expected if name not in state]
    unexpected = [name for name in state if name not in expected]
    misshaped = [
        f"{name} {list(state[name].shape)} for {list(tensor.shape)}"
        for name, tensor in expected.items()
        if name in state and state[name].shape != tensor.shape and not name.endswith("_extra_state")
    ]
    if missing or unexpected or misshaped:
        log.info("%s: %s", source, _describe(missing, unexpected, misshaped))
    if problems := _describe(_unmatched(missing, may_lack), _unmatched(unexpected, may_add), misshaped):
        raise UserError(f"{source} does not fit the model: {problems}. Use the settings that it was trained with")


def load_exactly(model: nn.Module, path: Path) -> None:
    state = read_weights(path)
    if hasattr(model, "mams") and not mams_part(state):
        raise _no_mams_weights(path)
    account_for(model, state, path)
    model.load_state_dict(state)


def mams_part(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(MAMS_PREFIX): tensor for name, tensor in state.items() if name.startswith(MAMS_PREFIX)}


def without_mams(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state.items() if not name.startswith(MAMS_PREFIX)}


def restore_mams(mams: Mams | None, state: Mapping[str, Tensor], source: object, *, from_baseline: bool) -> None:
    """Load MAMS's share of a checkpoint, after upstream's lenient loader has put the rest into the large module.

    `from_baseline` says that the checkpoint may be one without MAMS, to which it is being added.
    """
    saved = mams_part(state)
    if mams is None:
        if saved:
            raise UserError(f"{source} was trained with MAMS; give the method that it was trained with")
    elif saved:
        account_for(mams, saved, source)
        mams.load_state_dict(saved)
    elif from_baseline:
        log.info("%s has no MAMS weights, so the small module starts as a copy of the large one", source)
        mams.copy_large_weights()
    else:
        raise _no_mams_weights(source, "; to add MAMS to a baseline, train from it, or pass --mams-from-baseline")


def _no_mams_weights(source: object, cure: str = "; use a checkpoint that was trained with MAMS") -> UserError:
    return UserError(f"{source} has no MAMS weights{cure}")


def _unmatched(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def _describe(missing: Sequence[str], unexpected: Sequence[str], misshaped: Sequence[str]) -> str:
    kinds = {"missing": missing, "unexpected": unexpected, "mis-shaped": misshaped}
    return "; ".join(
        f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
        for kind, names in kinds.items()
        if names
    )

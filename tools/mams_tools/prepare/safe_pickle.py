"""Reading pickles of dictionaries and arrays without running their code.

Not even numpy's own constructors are handed to the file: with a forged dtype they read its bytes as pointers.
It gets inert stand-ins, which record their arguments, and the arrays are built from those afterwards.
"""

import pickle
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from mams_patches.errors import UserError

_MAX_DEPTH = 4
_NUMPY_CALLS = ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype")


class _Recorded:
    """A call that the pickle asked for and did not get."""

    __slots__ = ("arguments", "kind", "state")

    def __init__(self, kind: str, arguments: tuple[Any, ...]) -> None:
        self.kind, self.arguments = kind, arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ForbiddenCall(Exception):
    pass


# The Python unpickler, because the C one allocates as large a memo as the file asks for.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_CALLS:
            return lambda *arguments: _Recorded(name, arguments)
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return lambda items=None: dict(items) if isinstance(items, list) else {}
        if module in ("builtins", "__builtin__") and name in ("dict", "list", "bytes"):
            return lambda: {"dict": {}, "list": [], "bytes": b""}[name]
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, _: text.encode("latin-1")
        raise _ForbiddenCall(f"{module}.{name}")


def load_pickle(file: IO[bytes], name: str) -> dict[Any, Any]:
    try:
        loaded = _built(_Unpickler(file, encoding="latin-1").load(), _MAX_DEPTH, {})
    except _ForbiddenCall as call:
        raise UserError(
            f"{name} asks to run {call}, and pickles are read as data only. Save it with dicts and numpy arrays alone."
        ) from None
    except Exception:  # a damaged pickle can raise anything
        raise UserError(f"{name} is damaged, or not a pickle of plain arrays. Fetch it again.") from None
    if not isinstance(loaded, dict):
        raise UserError(f"{name} does not hold a dictionary by video id. Give a pickle in UniVL's format.")
    return loaded


def _built(value: Any, depth: int, done: dict[int, Any]) -> Any:
    """`done` keeps an object that is referred to many times from being built many times."""
    if not isinstance(value, dict | list | tuple | _Recorded):
        return value
    if depth < 0:
        raise ValueError("nested too deeply")
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {_built(k, 0, done): _built(item, depth - 1, done) for k, item in value.items()}
        elif isinstance(value, _Recorded):
            done[id(value)] = _array(value, lambda item: _built(item, depth - 1, done))
        else:
            done[id(value)] = [_built(item, depth - 1, done) for item in value]
    return done[id(value)]


def _array(call: _Recorded, build: Callable[[Any], Any]) -> Any:
    if call.kind == "scalar":
        dtype, data = call.arguments
        return _from_bytes(data, _dtype(dtype)).item() if data else ""
    if call.kind == "_frombuffer":
        data, dtype, shape, order = call.arguments
    else:
        _, shape, dtype, fortran, data = call.state
        order = "F" if fortran else "C"
    if _dtype(dtype).kind == "O":
        return np.fromiter(map(build, data), dtype=object, count=len(data)).reshape(shape)
    return _from_bytes(data, _dtype(dtype)).reshape(shape, order=order)


def _from_bytes(data: Any, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype=dtype)


def _dtype(call: _Recorded) -> np.dtype:
    code = call.arguments[0]
    if not re.fullmatch(r"[biufUO]\d+", code):
        raise ValueError("not a plain dtype")
    return np.dtype(object) if code[0] == "O" else np.dtype(code).newbyteorder(call.state[1])

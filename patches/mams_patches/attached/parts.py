"""Finding MAMS in a model, and the weights that its small modules share with the large one."""

import functools
import inspect
import sys
from collections.abc import Collection
from typing import Any

from torch import nn

from mams_core import Mams
from mams_patches.errors import UserError
from mams_patches.models.captioner import mams_of


def is_peft(model: Any) -> bool:
    return (peft := sys.modules.get("peft")) is not None and isinstance(model, peft.PeftModel)


def unwrapped(model: Any) -> Any:
    """The transformers model, which PEFT may have wrapped."""
    return model.get_base_model() if is_peft(model) else model


def require_mams(model: Any) -> Mams:
    if (mams := mams_of(unwrapped(model))) is None:
        raise UserError("this model has no MAMS; attach it first")
    return mams


def caller(module_name: str, class_name: str) -> Any:
    """The instance of that class whose method has led to this call, or None."""
    module, frame = sys.modules.get(module_name), inspect.currentframe()
    while module is not None and frame is not None:
        if frame.f_globals is vars(module) and isinstance(frame.f_locals.get("self"), getattr(module, class_name)):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def mix_in(instance: Any, mixin: type) -> None:
    """A subclass, and not patched methods, so that a deep copy of `instance` uses its own state."""
    plain: Any = type(instance)
    if not issubclass(plain, mixin):
        instance.__class__ = _subclass(mixin, plain)


def mix_out(instance: Any, mixin: type) -> None:
    if isinstance(instance, mixin):
        instance.__class__ = type(instance).__bases__[-1]


def shared_names(mams: Mams) -> list[str]:
    """The parameters of `mams` that are the large module's own, as frozen ones can be."""
    large = set(mams.adapter.large.parameters())
    return [name for name, each in mams.named_parameters(remove_duplicate=False) if each in large]


def stop_sharing(mams: Mams, names: Collection[str]) -> None:
    """Give each small module its own copy of these parameters. Those tied within a module stay tied."""
    copies: dict[tuple[str, nn.Parameter], nn.Parameter] = {}
    for name in names:
        shared, (owner, _, attribute) = mams.get_parameter(name), name.rpartition(".")
        key = (name.split(".")[1], shared)
        if key not in copies:
            copies[key] = nn.Parameter(shared.detach().clone(), shared.requires_grad)
        setattr(mams.get_submodule(owner), attribute, copies[key])


@functools.cache
def _subclass(mixin: Any, plain: Any) -> type:
    # transformers looks things up by a class's name and module, and by the signature of its `forward`.
    members = {"__module__": plain.__module__}
    if hasattr(mixin, "forward"):
        members["forward"] = functools.wraps(plain.forward)(lambda *args, **kwargs: mixin.forward(*args, **kwargs))
    return type(plain.__name__, (mixin, plain), members)

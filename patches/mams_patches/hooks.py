"""Run-time changes to upstream's code that come off without trace."""

import functools
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NoReturn

from mams_patches.errors import UserError

_ABSENT = object()


class Hooks(ExitStack):
    """A set of changes. `close()`, or the end of a `with` block, undoes them in reverse.

    A target is any object, or a dict such as a script's `globals()`.
    """

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make `target.name(...)` call `wrapper(original, ...)`."""
        original = _existing(target, name)

        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        # A static or class method is already bound, and must not be given an instance as well.
        stays_unbound = isinstance(inspect.getattr_static(target, name, None), staticmethod | classmethod)
        self.set(target, name, staticmethod(wrapped) if stays_unbound and isinstance(target, type) else wrapped)

    def replace(self, target: Any, name: str, value: Any) -> None:
        _existing(target, name)
        self.set(target, name, value)

    def set(self, target: Any, name: str, value: Any) -> None:
        """Like `replace`, for a name that need not exist."""
        if isinstance(target, MutableMapping):
            before, put, drop = target.get(name, _ABSENT), target.__setitem__, target.__delitem__
        else:
            # torch keeps submodules outside an instance's own dict.
            before = vars(target).get(name, vars(target).get("_modules", {}).get(name, _ABSENT))
            put, drop = functools.partial(setattr, target), functools.partial(delattr, target)
        put(name, value)
        self.callback(lambda: drop(name) if before is _ABSENT else put(name, before))

    def record(self, module: Any) -> list[Any]:
        """A list that receives each output of the torch `module`."""
        outputs: list[Any] = []
        self.enter_context(module.register_forward_hook(lambda module, inputs, output: outputs.append(output)))
        return outputs

    def provide(self, name: str, /, **members: Any) -> ModuleType:
        """Make `import name` give a module of `members`. Provide a package before its submodules."""
        module = ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        vars(module).update(members, __path__=[])
        self.set(sys.modules, name, module)
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            self.set(sys.modules[parent], child, module)
        return module

    def provide_unused(self, name: str, /, **members: Any) -> None:
        """Stand in for a module that upstream imports but does not need. Any other member raises when called."""

        def member(attribute: str) -> Callable[..., NoReturn]:
            if attribute.startswith("__"):
                raise AttributeError(attribute)

            def refuse(*args: Any, **kwargs: Any) -> NoReturn:
                raise UserError(f"this needs {name}.{attribute}; install the package {name.partition('.')[0]}")

            return refuse

        self.provide(name, __getattr__=member, **members)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require_extra(extra: str, packages: Iterable[str]) -> None:
    if missing := [package for package in packages if not is_installed(package)]:
        raise UserError(f"{extra} needs {', '.join(missing)}; in the mams folder, run: pip install '.[{extra}]'")


def _existing(target: Any, name: str) -> Any:
    found = target.get(name, _ABSENT) if isinstance(target, MutableMapping) else getattr(target, name, _ABSENT)
    if found is _ABSENT:
        raise AttributeError(f"cannot hook {name!r}: it is missing. Is the checkout at the commit that mams expects?")
    return found

"""What each setting means. The module `x.py` of a settings class has an `x.toml`, with a table named for the class."""

import sys
import tomllib
from pathlib import Path


def meanings(kind: type) -> dict[str, str]:
    """A subclass may say more of a field that it inherits. A field with a `description` needs no entry."""
    found: dict[str, str] = {}
    for owner in reversed(kind.__mro__):
        module = getattr(sys.modules[owner.__module__], "__file__", None)
        if module and (file := Path(module).with_suffix(".toml")).is_file():
            found |= tomllib.loads(file.read_text(encoding="utf-8")).get(owner.__name__, {})
    for name, field in getattr(kind, "model_fields", {}).items():
        if text := field.description:
            found[name] = f"{text[0].upper()}{text[1:]}."
    return found

"""A command's result, which is all that it prints on stdout."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from mams_patches.errors import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def emit(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(to_json(result) if as_json else "\n".join(map(printable, text.split("\n"))))


def to_json(value: object) -> str:
    return json.dumps(value, default=str, allow_nan=False)

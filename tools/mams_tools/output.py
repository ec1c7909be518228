"""What a command prints on stdout: its result, and nothing else."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def emit(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result, default=str, allow_nan=False) if as_json else text)

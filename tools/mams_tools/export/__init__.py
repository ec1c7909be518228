"""`mams export`: a trained model without its run, fit for the Hugging Face hub."""

from pathlib import Path
from typing import Annotated

import typer

from mams_patches.errors import printable
from mams_tools.output import JsonFlag, emit


def export(
    run: Annotated[Path, typer.Argument(help="A finished run.")],
    out: Annotated[Path, typer.Option(help="The folder to make.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a run's model and a model card to a folder that is fit for the hub."""
    from mams_patches.training.run import open_run
    from mams_tools.export import folder

    result = folder.export(open_run(run), out)
    lines = [
        f"Exported {result['bytes'] / 1e6:.1f} MB to {result['folder']}",
        *(f"  {name}" for name in result["files"]),
    ]
    if own := result["from_captions"]:
        lines.append(f"Words of your training captions are in {' and '.join(own)}. Read them before you upload it.")
    emit(result, "\n".join(map(printable, lines)), as_json)

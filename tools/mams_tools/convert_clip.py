"""`mams convert-clip`."""

from pathlib import Path
from typing import Annotated

import typer

from mams_tools.output import JsonFlag, emit


def convert_clip(
    archive: Annotated[
        Path, typer.Argument(help="ViT-L-14.tar. Opening it can run code, so it must be one you trust.")
    ],
    out: Annotated[Path | None, typer.Option(help="Default: beside the archive, as .safetensors.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert mPLUG-2's TorchScript CLIP archive to safetensors."""
    from mams_patches.mplug2.clip import convert_archive

    target = out or archive.parent / f"{archive.stem}.safetensors"
    tensors = convert_archive(archive, target)
    emit({"weights": str(target), "tensors": tensors}, f"Wrote {tensors} tensors to {target}", as_json)

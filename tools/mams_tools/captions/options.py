"""The options that cut a video, which `caption` and `explain` share."""

from typing import Annotated, Any

import typer

from mams_patches.data.fields import parse_seconds
from mams_patches.data.segments import Cutting
from mams_patches.errors import UserError

SegmentsOption = Annotated[
    str | None, typer.Option(metavar="scenes|SECONDS", help="Caption each shot, or each so many seconds.")
]
StartOption = Annotated[str | None, typer.Option(metavar="T", help="Start here, in seconds or as h:mm:ss.")]
EndOption = Annotated[str | None, typer.Option(metavar="T", help="End here.")]
MinLengthOption = Annotated[float | None, typer.Option(metavar="SECONDS", help="The shortest scene. Default: 1.")]
MaxLengthOption = Annotated[float | None, typer.Option(metavar="SECONDS", help="The longest scene. Default: 30.")]


def cutting_of(
    segments: str | None, start: str | None, end: str | None, min_length: float | None, max_length: float | None
) -> Cutting:
    try:
        length: Any = segments if segments == "scenes" else parse_seconds(segments, "--segments")
    except UserError:
        length = segments  # `Cutting` says what it takes.
    return Cutting(length, parse_seconds(start, "--start"), parse_seconds(end, "--end"), min_length, max_length)

"""`mams demo`: the methods side by side on generated videos."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mams_tools.output import JsonFlag, emit


def demo(
    out: Annotated[Path | None, typer.Option(help="Default: runs/demo-SEED.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Compare the methods on generated videos, in a few minutes on a laptop."""
    with contextlib.redirect_stdout(sys.stderr):
        from mams_tools.demo.comparison import run_demo

        result = run_demo(out or Path("runs", f"demo-{seed}"), seed)
    emit(result, _demo_table(result), as_json)


def _demo_table(result: dict[str, Any]) -> str:
    rows = [
        f"{name:<16}{row['exact']:>8.1%}{row['cider']:>8.1f}{row['small_share']:>13.0%}{row['video_tokens']:>14.1f}"
        for name, row in result["methods"].items()
    ]
    return "\n".join(
        [
            f"The data is generated: {result['held_out_videos']} held-out videos of 12 frames, half with 1-3 events",
            "and half with 8-10. A caption names every event, and the small module reads 6 frames.",
            "",
            f"{'':<16}{'exact':>8}{'CIDEr':>8}{'small share':>13}{'video tokens':>14}",
            *rows,
            "",
            "mams-glance     chooses from thumbnails, and encodes only the frames that it reads",
            "even-frames     control: one module, on 6 evenly spaced frames",
            "random-routing  control: mams-learned's two modules, chosen at random at its share",
            "",
            f"Open {result['page']} to see the frames and modules that it chose.",
        ]
    )

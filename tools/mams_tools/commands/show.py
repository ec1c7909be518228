"""`mams demo` and `mams explain`."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mams_patches.errors import UserError
from mams_tools.commands.runs import CheckoutOption, DataOption, RunArgument, SkipBadFlag, SplitOption
from mams_tools.output import JsonFlag, emit

log = logging.getLogger(__name__)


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
            "even-frames     control: one module, on 6 evenly spaced frames",
            "random-routing  control: mams-learned's two modules, chosen at random at its share",
            "",
            f"Open {result['page']} to see the frames and modules that it chose.",
        ]
    )


def explain(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="PAGE.html", help="The page to write.")],
    videos: Annotated[
        list[Path] | None, typer.Argument(metavar="[VIDEO...]", help="Default: the split's first.")
    ] = None,
    split: SplitOption = "test",
    data: DataOption = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the split's videos to show.")] = 12,
    skip_bad: SkipBadFlag = False,
    checkout: CheckoutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write an HTML page on the frames and modules that a run chooses."""
    # With --out before the videos, a slip would otherwise replace one of them.
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out must name an .html file, not {out}")
    with contextlib.redirect_stdout(sys.stderr):
        from mams_patches.runs.folder import open_run
        from mams_tools.explain.page import write_page
        from mams_tools.runs import evaluation

        opened = open_run(run)
        given = evaluation.file_clips(opened, videos, skip_bad) if videos else []
        try:
            scored, _ = evaluation.split_clips(opened, split, data, skip_bad)
        except UserError as error:
            if not given or data is not None:
                raise
            log.warning("warning: the page has no plots, because %s", error)
            scored = []
        shown = given or scored[:limit]
        write_page(opened, out, shown, scored, evaluation.Inference(checkout))
    emit({"page": str(out.resolve()), "videos": len(shown), "scored_videos": len(scored)}, f"Wrote {out}", as_json)

"""`mams prepare`: from a data set as published to a manifest."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from tabulate import tabulate
from typer.core import TyperCommand

from mams_tools.output import JsonFlag, emit

if TYPE_CHECKING:
    from mams_tools.prepare.pipeline import Report

_EXAMPLES = 5


class Command(TyperCommand):
    """Lets one --annotations take several paths, as a shell glob gives them. Typer's options take one value each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        listing = False
        for argument in args:
            if argument.startswith("-"):
                listing = argument.partition("=")[0] == "--annotations"
            elif listing and spread[-1] != "--annotations":
                spread.append("--annotations")
            spread.append(argument)
        return super().parse_args(ctx, spread)


def prepare(
    dataset: Annotated[Literal["msvd", "msrvtt", "youcook2", "custom"], typer.Argument(help="Which data set.")],
    annotations: Annotated[
        list[Path], typer.Option(metavar="PATH...", help="Captions, split lists and mappings: files, zips or folders.")
    ],
    out: Annotated[Path, typer.Option(metavar="MANIFEST", help="The manifest to write, such as data/msvd.jsonl.")],
    videos: Annotated[Path | None, typer.Option(metavar="DIR", help="The videos, at any depth.")] = None,
    features: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A folder of .npy files, or one of UniVL's feature pickles.")
    ] = None,
    feature_model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Extract features from --videos with this image model, for UniVL."),
    ] = None,
    video_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column or key that names the video, for custom data.")
    ] = None,
    caption_column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Likewise, for the captions. Repeat it to take several.")
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Count and leave out bad videos, features and segments; do not stop.")
    ] = False,
    val_share: Annotated[float, typer.Option(min=0, max=1, help="Of the videos, for custom data with no split.")] = 0.1,
    test_share: Annotated[float, typer.Option(min=0, max=1, help="Likewise, for the test split.")] = 0.1,
    seed: Annotated[int, typer.Option(help="Of that split.")] = 0,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Videos checked at once. Default: one a core, up to 8.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn a data set into a manifest that every backbone trains from."""
    from mams_tools.prepare.pipeline import Request, prepare_manifest

    report = prepare_manifest(
        Request(
            dataset=dataset,
            annotations=annotations,
            out=out,
            videos=videos,
            features=features,
            feature_model=feature_model,
            skip_bad=skip_bad,
            val_share=val_share,
            test_share=test_share,
            seed=seed,
            workers=workers or min(8, os.cpu_count() or 1),
            video_column=video_column,
            caption_columns=tuple(caption_column or ()),
        )
    )
    result = {"manifest": out, "splits": report.splits, **report.left_out, "notes": report.notes}
    emit(result, _describe(report, out), as_json)


def _describe(report: "Report", out: Path) -> str:
    from mams_patches.data.fields import some_of

    rows = [{"split": split, **counts} for split, counts in report.splits.items()]
    lines = [tabulate(rows, "keys", "plain", intfmt=",")]
    titles = {
        "missing": "videos that were not found",
        "bad": "clips that cannot be read",
        "uncaptioned": "clips without a caption",
        "unlisted": "clips that no split lists",
    }
    for kind, names in report.left_out.items():
        if names:
            lines.append(f"Left out, {titles[kind]}: {len(names):,}")
            lines.append(f"  {some_of(names, _EXAMPLES)}" + (" (--json lists all)" if len(names) > _EXAMPLES else ""))
    return "\n".join([*lines, f"Wrote {out}"])

"""The entry point of the `mams` command."""

import io
import sys

import typer

from mams_patches.errors import exit_on_error
from mams_tools.commands import (
    bench,
    caption,
    convert_clip,
    doctor,
    patches,
    prepare,
    regress,
    reproduce,
    runs,
    score,
    show,
)
from mams_tools.output import configure_logging

app = typer.Typer(
    help="Model-Agnostic Module Selection for video captioning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(caption.caption)
app.command()(show.demo)
app.command()(doctor.doctor)
app.command()(runs.train)
app.command()(runs.evaluate)
app.command()(show.explain)
app.command()(reproduce.reproduce)
app.command()(reproduce.check_baseline)
app.command()(regress.regress)
app.command()(bench.bench)
app.command()(patches.fetch)
app.command()(patches.apply_patches)
app.command()(patches.revert_patches)
app.command()(patches.patch_status)
app.command()(patches.regenerate_patches)
app.command(cls=prepare.PrepareCommand)(prepare.prepare)
app.command()(score.score)
app.command()(convert_clip.convert_clip)


def main() -> None:
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A caption or file name may not fit the terminal's encoding.
    with exit_on_error():
        app(prog_name="mams")

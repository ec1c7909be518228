"""The entry point of the `mams` command."""

import logging
import sys

import typer

from mams_patches.runtime.errors import UserError
from mams_tools.commands import patches, prepare, score

app = typer.Typer(
    help="Model-Agnostic Module Selection for video captioning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(patches.fetch)
app.command()(patches.apply_patches)
app.command()(patches.revert_patches)
app.command()(patches.patch_status)
app.command()(patches.regenerate_patches)
app.command(cls=prepare.PrepareCommand)(prepare.prepare)
app.command()(score.score)


@app.callback()
def configure_logging() -> None:
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    for package in ("mams_core", "mams_patches", "mams_tools"):
        logging.getLogger(package).setLevel(logging.INFO)


def main() -> None:
    try:
        app(prog_name="mams")
    except UserError as error:
        print("mams: " + " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2)

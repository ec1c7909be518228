"""A Typer program whose commands are listed by job, and take the common options before or after their name."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from mams_patches.errors import UserError
from mams_tools.invocation.config_file import read_config, with_file_settings
from mams_tools.output import silenced

_CONFIG: dict[str, Any] = {"metavar": "FILE.toml", "help": "Read options from a file. The command line wins."}
QuietFlag = Annotated[bool, typer.Option("--quiet", "-q", help="Print only results, warnings and errors.")]


class Program(typer.Typer):
    def __init__(self, summary: str) -> None:
        super().__init__(
            help=summary,
            cls=_ByJob,
            callback=_before_the_name,
            no_args_is_help=True,
            pretty_exceptions_enable=False,
            rich_markup_mode=None,
            context_settings={"help_option_names": ["-h", "--help"]},
        )

    def add(self, job: str, command: Callable[..., None], kind: type[TyperCommand] | None = None) -> None:
        """`job` is the heading that `--help` lists the command under."""
        self.command(cls=kind, rich_help_panel=job)(_with_common_options(command))


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        jobs, width = defaultdict(list), max(map(len, self.commands))
        for name, command in self.commands.items():
            assert isinstance(command, TyperCommand)
            jobs[command.rich_help_panel].append((name.ljust(width), command.get_short_help_str(limit=200)))
        for job, rows in jobs.items():
            with formatter.section(job):
                formatter.write_dl(rows)


def _print_version(ctx: typer.Context, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        print(f"mams {metadata.version('mams')}")
        raise typer.Exit


def _before_the_name(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    quiet: QuietFlag = False,
    config: Annotated[Path | None, typer.Option(**_CONFIG)] = None,
) -> None:
    pass  # The command finds these in its parent's context.


def _take_defaults(ctx: typer.Context, path: Path | None) -> None:
    earlier = ctx.find_root().params.get("config")
    if ctx.resilient_parsing:  # The shell is completing a word.
        return
    if path and earlier:
        raise UserError("--config is given both before and after the command's name; give one file")
    if chosen := path or earlier:
        ctx.default_map = read_config(Path(chosen), ctx)


def _after_the_name(
    ctx: typer.Context,
    quiet: QuietFlag = False,
    config: Annotated[Path | None, typer.Option(**_CONFIG, callback=_take_defaults, is_eager=True)] = None,
) -> None:
    """Its parameters are added to every command's."""


def _with_common_options(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*, ctx: typer.Context, quiet: bool, config: Path | None, **options: Any) -> None:
        with silenced() if quiet or ctx.find_root().params.get("quiet") else contextlib.nullcontext():
            command(**with_file_settings(options, ctx))

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for function in (command, _after_the_name)
        for parameter in inspect.signature(function).parameters.values()
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run

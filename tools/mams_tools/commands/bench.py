"""`mams bench`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

from mams_tools.commands.runs import CheckoutOption, SetOption, parse_assignments
from mams_tools.output import JsonFlag, emit


def bench(
    backbone: Annotated[str, typer.Option(help="swinbert, univl, mplug2 or git.")],
    size: Annotated[Literal["tiny", "paper"], typer.Option()] = "paper",
    videos: Annotated[int, typer.Option(min=1, help="Captioned together, as one batch.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds, after one to warm up.")] = 3,
    training: Annotated[bool, typer.Option(help="Time a training step too.")] = True,
    checkout: CheckoutOption = None,
    assignments: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time upstream's decoder against the fast path, with and without MAMS."""
    with contextlib.redirect_stdout(sys.stderr):
        from mams_tools.bench.session import run_bench

        result = run_bench(backbone, size, videos, repeats, training, parse_assignments(assignments), checkout)
    emit(result, "\n".join(_report(result)), as_json)


def _report(result: dict[str, Any]) -> Iterator[str]:
    machine = result["hardware"]
    yield f"{result['backbone']} at {result['size']} size in fp32: {result['videos']} x {result['frames']} frames"
    yield f"{machine['gpu'] or machine['cpu']}, {machine['threads']} threads, torch {machine['torch']}"
    yield f"The weights are random, so every caption is fixed at {result['fixed_steps']} steps."
    yield f"Seconds are the median (least to most) of {result['repeats']} interleaved rounds, after a warm-up.\n"
    yield f"{'':<12}{'encode':>9}{'route':>9}{'generate':>9}{'GFLOP':>10}{'peak MiB':>10}  total"
    for name, variant in result["variants"].items():
        stages = "".join(f"{variant['seconds'][stage]['median']:>9.3f}" for stage in ("encode", "route", "generate"))
        counts = f"{variant['flops'] / 1e9:>10.1f}{variant['peak_memory_bytes'] / 2**20:>10.1f}"
        yield f"{name:<12}{stages}{counts}  {_ranged(variant['seconds']['total'], '.3f')}"
    yield f"\nspeed-up of the fast path: {_ranged(result['speedup_spread'], '.1f')}"
    routing_time = _ranged(result["routing_time_overhead"], ".2%")
    yield f"routing adds {result['routing_overhead']:.2%} of FLOPs and {routing_time} of time"
    yield f"captions equal to upstream's: {'yes' if result['captions_equal'] else 'NO'}"
    if step := result["training_step"]:
        times = ", ".join(f"{method} {_ranged(seconds, '.2f')}" for method, seconds in step["seconds"].items())
        yield f"training step of {step['videos']} videos, {step['small_share']:.0%} of them small: {times}"


def _ranged(spread: dict[str, float], style: str) -> str:
    return f"{spread['median']:{style}} ({spread['min']:{style}} to {spread['max']:{style}})"

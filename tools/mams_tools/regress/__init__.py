"""`mams regress`: the regression test, on a user's own checkout, weights, data and GPU."""

import contextlib
import math
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate

from mams_tools import options
from mams_tools.output import JsonFlag, emit


def regress(
    backbone: Annotated[str, typer.Option(metavar="NAME", help="Any that `mams train` trains.")],
    weights: Annotated[str | None, typer.Option(help="As for `mams train`. Default: seeded random ones.")] = None,
    data: Annotated[Path | None, typer.Option(help="A manifest. Default: a few generated clips.")] = None,
    size: options.SizeOption = None,
    engine: options.EngineOption = None,
    checkout: options.CheckoutOption = None,
    assignments: options.SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a checkout against upstream, and an engine against fp32. Exits with 1 on a difference."""
    settings = options.parse_assignments(assignments) | ({"engine": engine} if engine else {})
    with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as temporary:
        from mams_patches import ranks
        from mams_tools.regress.checks import run_checks
        from mams_tools.train.planning import Request

        folder = Path(temporary).resolve()
        request = Request(folder, data, backbone, size=size, weights=weights, checkout=checkout, settings=settings)
        plan, checks = run_checks(request)
    passed, device = all(check.passed for check in checks), ranks.device().type
    rows = [
        ("ok" if c.passed else "DIFFERS", c.name, c.against, f"{c.difference:.2g}", f"{c.tolerance:.2g}", c.note)
        for c in checks
    ]
    table = tabulate(rows, ("", "check", "against", "difference", "tolerance", ""), "plain", disable_numparse=True)
    listed = [
        asdict(check) | {"passed": check.passed} | ({} if math.isfinite(check.difference) else {"difference": None})
        for check in checks
    ]
    result = {"backbone": plan.backbone, "size": plan.size, "device": device, "passed": passed, "checks": listed}
    emit(result, f"{plan.backbone}, {plan.size} size, on {device}\n{table}", as_json)
    if not passed:
        raise SystemExit(1)

"""`mams doctor`."""

from dataclasses import asdict

import typer

from mams_tools.doctor import run_checks
from mams_tools.output import JsonFlag, emit


def doctor(as_json: JsonFlag = False) -> None:
    """Check the installation. Exits with 1 only if something that every command needs is broken."""
    checks = run_checks()
    lines = []
    for check in checks:
        lines.append(f"{'ok' if check.ok else 'FAIL' if check.required else '-':<5}{check.name:<19}{check.detail}")
        lines += [f"{'':<24}mend: {check.mend}"] if check.mend else []
    usable = all(check.ok for check in checks if check.required)
    emit({"ok": usable, "checks": [asdict(check) for check in checks]}, "\n".join(lines), as_json)
    raise typer.Exit(0 if usable else 1)

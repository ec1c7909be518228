"""The commands that get a checkout, patch it, and convert the weights that it needs."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mams_patches.upstream import patching
from mams_patches.upstream.checkouts import fetch_checkout, find_checkout, upstream_names
from mams_patches.upstream.regenerating import regenerate_series
from mams_tools.output import JsonFlag, emit

Name = Annotated[str, typer.Argument(metavar="NAME", help=f"One of {', '.join(upstream_names())}.")]
Checkout = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The checkout. Default: under $MAMS_UPSTREAM_DIR, upstream/ or ~/.cache/mams/upstream."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Make every check and list the changes, but write nothing.")]


def fetch(name: Name, checkout: Checkout = None, as_json: JsonFlag = False) -> None:
    """Download a backbone's repository at its pinned commit."""
    fetched = fetch_checkout(name, checkout)
    emit(asdict(fetched), f"{'Fetched' if fetched.downloaded else 'Already there:'} {fetched.checkout}", as_json)


def apply_patches(name: Name, checkout: Checkout = None, dry_run: DryRun = False, as_json: JsonFlag = False) -> None:
    """Patch a checkout, or upgrade its patches."""
    folder = find_checkout(name, checkout)
    _report(name, folder, patching.apply_series(name, folder, dry_run=dry_run), "patch", dry_run, as_json)


def revert_patches(name: Name, checkout: Checkout = None, dry_run: DryRun = False, as_json: JsonFlag = False) -> None:
    """Take the patches out of a checkout, byte for byte."""
    folder = find_checkout(name, checkout)
    _report(name, folder, patching.revert_series(name, folder, dry_run=dry_run), "revert", dry_run, as_json)


def patch_status(name: Name, checkout: Checkout = None, as_json: JsonFlag = False) -> None:
    """Say whether a checkout is patched."""
    found = patching.patch_status(name, find_checkout(name, checkout))
    files = {target.path: target.state for target in found.targets}
    result = {"backbone": name, "checkout": found.checkout, "state": found.state, "message": found.message}
    details = {"commit": found.commit, "expected_commit": found.upstream.commit, "files": files}
    lines = [found.message, *(f"  {state:<10}{path}" for path, state in files.items())]
    emit(result | details, "\n".join(lines), as_json)


def regenerate_patches(
    name: Name,
    checkout: Annotated[Path, typer.Option(metavar="DIR", help="The edited git checkout.")],
    reason: Annotated[
        list[str] | None,
        typer.Option(metavar="[PATH=]TEXT", help="Why the new patches exist, or with PATH= why that file's does."),
    ] = None,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """For maintainers: rewrite a series from an edited checkout."""
    result = regenerate_series(name, find_checkout(name, checkout), reason or [], dry_run=dry_run)
    lines = [
        f"{'Would regenerate' if dry_run else 'Regenerated'} {result.series}",
        *(f"  written    {patch}" for patch in result.written),
        *(f"  unchanged  {patch}" for patch in result.unchanged),
        *(f"  removed    {patch}" for patch in result.removed),
        *(f"  left out   {path} (`git add` it to include it)" for path in result.left_out),
    ]
    emit(asdict(result) | {"dry_run": dry_run}, "\n".join(lines), as_json)


def _report(name: str, checkout: Path, changed: list[str], verb: str, dry_run: bool, as_json: bool) -> None:
    if changed:
        heading = f"Would {verb} {checkout}" if dry_run else f"{verb.capitalize()}ed {checkout}"
    else:
        heading = f"{checkout} is already {verb}ed; no file changed."
    result = {"backbone": name, "checkout": checkout, "changed": changed, "dry_run": dry_run}
    emit(result, "\n  ".join([heading, *changed]), as_json)


def convert_clip(
    archive: Annotated[
        Path, typer.Argument(help="ViT-L-14.tar. Opening it can run code, so it must be one you trust.")
    ],
    out: Annotated[Path | None, typer.Option(help="Default: beside the archive, as .safetensors.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert mPLUG-2's TorchScript CLIP archive to safetensors."""
    from mams_patches.mplug2.clip import convert_archive

    target = out or archive.parent / f"{archive.stem}.safetensors"
    tensors = convert_archive(archive, target)
    emit({"weights": str(target), "tensors": tensors}, f"Wrote {tensors} tensors to {target}", as_json)

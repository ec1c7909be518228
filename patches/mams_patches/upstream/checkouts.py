"""Finding or downloading the checkout of a backbone whose package holds an `upstream.json`."""

import json
import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

import mams_patches
from mams_patches.errors import UserError

log = logging.getLogger(__name__)
BACKBONES = Path(mams_patches.__file__).resolve().parent
# Git hooks export these, and they would point at the caller's repository.
FOREIGN_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


@dataclass(frozen=True)
class Upstream:
    name: str
    folder: str
    url: str
    commit: str


def upstream_names() -> list[str]:
    return sorted(path.parent.name for path in BACKBONES.glob("*/upstream.json"))


def upstream(name: str) -> Upstream:
    names = upstream_names()
    if name not in names:
        raise UserError(f"'{name}' is not a backbone with a checkout; choose one of {', '.join(names)}.")
    return Upstream(name, **json.loads((BACKBONES / name / "upstream.json").read_bytes()))


def series_folder(name: str) -> Path:
    return BACKBONES / upstream(name).name / "series"


class GitError(UserError):
    """Git is missing, or failed; the message is its own."""


def git(checkout: Path, *arguments: str) -> bytes:
    environment = {key: value for key, value in os.environ.items() if key not in FOREIGN_VARIABLES}
    # Reading must not write to the repository, nor send a partial clone to the network.
    environment |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
    # Naming the repository stops git from looking for one in the folders above.
    command = ["git", "--git-dir=.git", *arguments]
    try:
        done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise GitError("git is not installed") from None
    if done.returncode:
        raise GitError(" ".join(done.stderr.decode(errors="replace").split()))
    return done.stdout


def succeeds(checkout: Path, *arguments: str) -> bool:
    try:
        git(checkout, *arguments)
    except GitError:
        return False
    return True


def head_commit(checkout: Path) -> str | None:
    """None for a download without `.git`, and wherever git cannot tell."""
    try:
        return git(checkout, "rev-parse", "--verify", "HEAD").decode().strip()
    except GitError:
        return None


@contextmanager
def working_in(folder: Path, *, create: bool = False) -> Iterator[None]:
    """Hold the folder's lock, and report what the file system refuses meanwhile as a UserError.

    The lock is on the folder itself: a lock file would be left in the checkout, and cannot be made in a read-only one.
    """
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if not filelock.lock_descriptor(descriptor, blocking=False):
                log.info("Waiting for another mams process to finish in %s", folder)
                filelock.lock_descriptor(descriptor)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UserError(
            f"Cannot use {error.filename or folder}: {error.strerror or error}; "
            "check its permissions and the free space, then run the command again."
        ) from error


@dataclass(frozen=True)
class Fetched:
    backbone: str
    checkout: Path
    commit: str | None  # None for a download without `.git` that was already there
    downloaded: bool


def _places(name: str, explicit: Path | None) -> tuple[list[Path], Path]:
    """Where a checkout is looked for, in order, and where a download goes."""
    folder, source_tree = upstream(name).folder, BACKBONES.parents[1]
    if explicit is not None:
        return [place := explicit.expanduser().resolve()], place
    chosen = os.environ.get("MAMS_UPSTREAM_DIR")
    submodules = source_tree / "upstream" if (source_tree / ".gitmodules").is_file() else None
    # Not under cache_dir(): a checkout is an input, and moving the cache must not hide it.
    roots = filter(None, [chosen, "upstream", submodules, "~/.cache/mams/upstream"])
    places = [Path(root, folder).expanduser().resolve() for root in roots]
    return list(dict.fromkeys(places)), places[0 if chosen else -1]


def is_populated(folder: Path) -> bool:
    """False for the empty folder of a submodule that was never fetched."""
    try:
        return any(not path.name.startswith(".") for path in folder.iterdir())
    except OSError:
        return False


def find_checkout(name: str, explicit: Path | None = None) -> Path:
    """The checkout's absolute path."""
    places, _ = _places(name, explicit)
    if checkout := next(filter(is_populated, places), None):
        return checkout
    cure = (
        f"run `mams fetch {name}`, or name one with --checkout"
        if explicit is None
        else f"check the path, or run `mams fetch {name}` and leave --checkout out"
    )
    raise UserError(f"No {upstream(name).folder} checkout at {' or '.join(map(str, places))}; {cure}.")


def fetch_checkout(name: str, explicit: Path | None = None) -> Fetched:
    """A checkout that is already there is left as it is."""
    source = upstream(name)
    places, destination = _places(name, explicit)
    checkout = next(filter(is_populated, places), destination)
    with working_in(checkout.parent, create=True):
        if not checkout.exists() or (checkout.is_dir() and not any(checkout.iterdir())):
            _download(source, checkout)
            return Fetched(name, checkout, source.commit, downloaded=True)
    commit = head_commit(checkout)
    if not is_populated(checkout) or (commit is None and explicit is not None):
        raise UserError(f"{checkout} already holds something else; give --checkout a new or empty folder.")
    if commit not in (None, source.commit):
        raise UserError(
            f"{checkout} is at commit {commit}, expected {source.commit}; "
            f"run `git checkout {source.commit}` there, or give --checkout a new folder."
        )
    return Fetched(name, checkout, commit, downloaded=False)


def _download(source: Upstream, checkout: Path) -> None:
    """The checkout appears whole, by a rename, so a broken download is never mistaken for one."""
    log.info("Fetching %s at %s", source.url, source.commit)
    partial = checkout.with_name(f".{checkout.name}.mams-download")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        git(partial, "init", "--quiet")
        git(partial, "remote", "add", "origin", source.url)
        git(partial, "fetch", "--quiet", "--depth=1", "origin", source.commit)
        git(partial, "checkout", "--quiet", "--detach", source.commit)
        partial.replace(checkout)
    except GitError as error:
        raise UserError(
            f"Could not fetch {source.url} ({error}); check git and the network, "
            f"or unpack {source.url}/archive/{source.commit}.zip as {checkout}."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)

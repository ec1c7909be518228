"""Running git on a checkout's own repository, never on one that surrounds it."""

import os
import subprocess
from pathlib import Path

from mams_patches.errors import UserError

# Git hooks export these, and they would point at the caller's repository.
FOREIGN_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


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

"""What happens to stored files, and the disks and accounts that read and write them."""

import itertools
import os
import resource
import shutil
from contextlib import contextmanager

import pytest

from mams_patches.errors import UserError

DAMAGES = {
    "removed": None,
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "cut at a line": lambda data: data[: data.rfind(b"\n", 0, len(data) - 1) + 1],
    "zeroed": lambda data: bytes(len(data)),
    "zeroed at the end": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}


def damage(path, how):
    if DAMAGES[how] is None:
        path.unlink()
    else:
        path.write_bytes(DAMAGES[how](path.read_bytes()))


@contextmanager
def file_size_limit(size):
    """Writes fail part way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def without_privileges():
    """Permissions do not stop root."""
    account = os.geteuid()
    os.seteuid(account or 65534)
    try:
        yield
    finally:
        os.seteuid(account)


def assert_each_file_is_named_or_not_needed(run, use, needed, damages=DAMAGES):
    """`use` reads the folder `run`. It must name each damaged file that is `needed`, and do without all the others."""
    kept = shutil.copytree(run, run.with_name("kept"))

    def restore():
        shutil.rmtree(run)
        shutil.copytree(kept, run)

    files = [path for path in sorted(run.rglob("*")) if path.is_file()]
    assert {"run.json", "checkpoint.json", "model.safetensors"} < {path.name for path in files if needed(path)}
    expected = use()
    for how in damages:
        for path in filter(needed, files):
            restore()
            damage(path, how)
            with pytest.raises(UserError) as caught:
                use()
            assert f"{path} is {'missing' if how == 'removed' else 'damaged'}" in str(caught.value), how
            assert "\n" not in str(caught.value)
            assert [each for each in files if not each.exists()] == [path] * (how == "removed")
        restore()
        for path in itertools.filterfalse(needed, files):
            damage(path, how)
        assert use() == expected, how


def is_needed_to_caption(path):
    return "assets" in path.parts or path.name in ("run.json", "checkpoint.json", "model.safetensors")


def is_needed_to_resume(path):
    return is_needed_to_caption(path) or path.suffix == ".pt"

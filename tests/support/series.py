"""A made-up backbone, `toy`, with a small git repository for its upstream."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from mams_patches.upstream import checkouts
from mams_patches.upstream.regenerating import regenerate_series

URL = "https://upstream.invalid/Toy"
FILES = {
    "train.py": b"import model\n\ndef main():\n    model.fit()\n\nmain()",
    "src/model.py": b"def fit():\n    return 1\n",
    "src/other.py": b"A = 1\n",
    "configs/base.yaml": b"width: 8\n",
}
PATCHED = {
    "extra/deep/entry.py": b"ENTRY = 1",
    "src/model.py": b"def fit():\n    return 1\n\nwrap(fit)\n",
    "train.py": b"import hooks\nimport model\n\ndef main():\n    hooks.install()\n    model.fit()\n\nmain()",
}
# A later release changes one patch, keeps one, drops one and adds one.
NEXT_RELEASE = {
    "src/model.py": PATCHED["src/model.py"],
    "src/other.py": b"A = 1\nB = 2\n",
    "train.py": b"import model\n\ndef main():\n    attach()\n    model.fit()\n\nmain()",
}


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *map(str, arguments)], cwd=folder, text=True).strip()


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def snapshot(folder):
    """The mode and content of everything in a folder, outside `.git`."""
    return {
        path.relative_to(folder).as_posix(): (
            stat.S_IMODE(path.lstat().st_mode),
            path.read_bytes() if path.is_file() else None,
        )
        for path in folder.rglob("*")
        if ".git" not in path.relative_to(folder).parts
    }


def contents(folder):
    """The files of a folder, without the record."""
    files = {path: content for path, (_, content) in snapshot(folder).items() if content is not None}
    files.pop(".mams-patches.json", None)
    return files


class Toy:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.origin = root / "origin"
        self.backbones = root / "project" / "patches" / "mams_patches"
        self.series = self.backbones / "toy" / "series"
        write(self.origin, FILES)
        (self.origin / "train.py").chmod(0o755)
        git(self.origin, "init", "-q", "--template=")
        self.commit = self.commit_all(self.origin)
        description = {"folder": "Toy", "url": URL, "commit": self.commit}
        write(self.backbones, {"toy/upstream.json": json.dumps(description).encode()})
        monkeypatch.setattr(checkouts, "BACKBONES", self.backbones)
        monkeypatch.setenv("HOME", str(root / "home"))
        monkeypatch.setenv("MAMS_CACHE_DIR", str(root / "cache"))
        monkeypatch.delenv("MAMS_UPSTREAM_DIR", raising=False)
        monkeypatch.chdir(root)

    def commit_all(self, folder):
        git(folder, "add", "-A")
        git(folder, "commit", "-q", "--allow-empty", "-m", "Change")
        return git(folder, "rev-parse", "HEAD")

    def checkout(self, path="my checkouts/Toy 1"):
        return Path(shutil.copytree(self.origin, self.root / path))

    def release(self, files=PATCHED):
        edited = self.checkout("edited")
        write(edited, files)
        regenerate_series("toy", edited, ["Call the hooks."])
        shutil.rmtree(edited)

    def start(self, code, *arguments):
        """Run Python in another process that also knows this backbone."""
        setup = "import pathlib\nfrom mams_patches.upstream import checkouts\n"
        setup += f"checkouts.BACKBONES = pathlib.Path({str(self.backbones)!r})\n"
        command = [sys.executable, "-c", setup + code, *map(os.fspath, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def in_a_fork(job):
    """Start `job` in a forked process, which is far quicker than a new interpreter. Returns a function that waits."""
    if (pid := os.fork()) == 0:
        status = 1
        try:
            job()
            status = 0
        except KeyboardInterrupt:
            status = 130
        finally:
            os._exit(status)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

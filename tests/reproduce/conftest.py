import json
import shutil
import sys

import pytest

from mams_tools import cli


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `mams` in this process, which spares it the imports. Returns its JSON, or else its output, and its errors."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["mams", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, errors = capsys.readouterr()
        assert ended.value.code == status, errors
        return (json.loads(out) if "--json" in arguments and out else out), errors

    return run


@pytest.fixture
def without_java(monkeypatch):
    """METEOR takes ten seconds to start."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **options: None if name == "java" else which(name, **options))

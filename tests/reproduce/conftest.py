import json
import shutil
import sys

import pytest

from mams_patches.backbone import describe_backbone
from mams_tools import cli
from mams_tools.reproduce.catalog import catalog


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
def glances(monkeypatch):
    """`glances("univl")` lets that backbone train with mams-glance, and none of the others."""

    def choose(*names):
        for name in catalog().backbones:
            monkeypatch.setattr(type(describe_backbone(name)), "glances", name in names)

    return choose


@pytest.fixture
def without_java(monkeypatch):
    """METEOR takes ten seconds to start."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **options: None if name == "java" else which(name, **options))

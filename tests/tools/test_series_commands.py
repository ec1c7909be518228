import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from mams_tools.cli import app
from support.series import FILES, PATCHED, Toy, contents, write


def test_a_maintainer_and_a_user_on_the_command_line(tmp_path, monkeypatch):
    def text(command, checkout, *options):
        arguments = [command, "toy", "--checkout", str(checkout), *options]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    def result(*arguments):
        return json.loads(text(*arguments, "--json"))

    toy = Toy(tmp_path, monkeypatch)
    edited, checkout = toy.checkout("edited"), toy.checkout()
    write(edited, PATCHED)
    assert "Would regenerate" in text("regenerate-patches", edited, "--reason", "Why.", "--dry-run")
    assert result("patch-status", checkout)["state"] == "no-series"
    assert len(result("regenerate-patches", edited, "--reason", "Why.")["written"]) == 3
    assert result("fetch", checkout)["downloaded"] is False
    assert text("apply-patches", checkout, "--dry-run").startswith("Would patch")
    assert result("apply-patches", checkout)["changed"] == list(PATCHED)
    assert "already patched" in text("apply-patches", checkout)
    assert result("revert-patches", checkout, "--dry-run")["dry_run"] is True
    assert result("patch-status", checkout)["files"] == dict.fromkeys(PATCHED, "patched")
    assert text("revert-patches", checkout).startswith("Reverted")
    assert "is unpatched" in text("patch-status", checkout)
    assert contents(checkout) == FILES


@pytest.mark.parametrize(("name", "words"), [("git", "choose one of"), ("univl", "`mams fetch univl`")])
def test_a_mistake_gets_one_line(mams, tmp_path, name, words):
    done = mams("apply-patches", name, "--checkout", tmp_path / "missing", status=2)
    assert done.stdout == "" and done.stderr.count("\n") == 1 and words in done.stderr


def test_patching_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, mams_tools.checkouts; sys.exit('torch' in sys.modules)"], check=True
    )

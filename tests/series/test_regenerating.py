import io
import random
import shutil

import pytest

from mams_patches.errors import UserError
from mams_patches.upstream.patching import apply_series, read_series, revert_series
from mams_patches.upstream.regenerating import added_hunks, regenerate_series
from support.series import FILES, PATCHED, Toy, contents, git, snapshot, write


@pytest.fixture
def toy(tmp_path, monkeypatch):
    return Toy(tmp_path, monkeypatch)


def reasons():
    return {patch.file.name: patch.reason for patch in read_series("toy").values()}


def test_any_insertion_is_add_only():
    # With so few distinct lines, a generic diff often shows an insertion as a move.
    generator = random.Random(0)
    for _ in range(500):
        new = generator.choices([b"a\n", b"b\n", b"\n", b"c\rd\n"], k=generator.randrange(14))
        before = b"".join(line for line in new if generator.random() < 0.6)
        lines = io.BytesIO(before).readlines()
        for start, added in added_hunks(before, b"".join(new), "a.py").items():
            lines[start - 1 : start - 1] = added
        assert lines == new


def test_patch_quotes_nothing_and_states_its_reason(toy):
    toy.release()
    header, diff = (toy.series / "0003-train.patch").read_text().split("\n\n")
    assert header.startswith("Reason: Call the hooks.\nFormat: 1\nFile: train.py\nBefore: sha256:")
    assert diff.splitlines()[3:] == ["@@ -0,0 +1,1 @@", "+import hooks", "@@ -3,0 +5,1 @@", "+    hooks.install()"]


def test_names_and_reasons_are_kept_and_the_checkout_stays_revertible(toy):
    toy.release()
    checkout = toy.checkout()
    apply_series("toy", checkout)
    write(checkout, {"train.py": b"# more\n" + PATCHED["train.py"], "src/other.py": b"A = 1\nB = 2\n"})
    (checkout / "extra/deep/entry.py").unlink()
    long_reason = " ".join(["Set B=2, for a well-known reason."] * 9)
    before = snapshot(toy.series)
    planned = regenerate_series("toy", checkout, [long_reason], dry_run=True)
    assert snapshot(toy.series) == before
    result = regenerate_series("toy", checkout, [long_reason])
    assert result == planned
    assert (result.written, result.removed) == (["0003-train.patch", "0004-other.patch"], ["0001-entry.patch"])
    assert list(reasons().values()) == ["Call the hooks.", "Call the hooks.", long_reason]
    assert regenerate_series("toy", checkout, ["train.py=Attach."]).written == ["0003-train.patch"]
    assert reasons()["0003-train.patch"] == "Attach."
    shutil.rmtree(toy.series)
    revert_series("toy", checkout)
    assert snapshot(checkout) == snapshot(toy.origin)


def test_new_files_agree_with_git_apply(toy):
    edited, ours, theirs = toy.checkout("edited"), toy.checkout("ours"), toy.checkout("theirs")
    new = {"pkg/__init__.py": b"", "my runs/gö.sh": b"-- a\n++ b\n@@ -1,0 +1,1 @@\nnew file mode 100755\n"}
    write(edited, new | {"log.txt": b"output\n", "__pycache__/train.pyc": b"\0"})
    (edited / "my runs/gö.sh").chmod(0o755)
    git(edited, "add", "my runs")
    assert regenerate_series("toy", edited, ["New files."]).left_out == ["log.txt"]
    apply_series("toy", ours)
    git(theirs, "apply", "--unidiff-zero", *sorted(toy.series.iterdir()))
    assert contents(ours) == FILES | new
    assert snapshot(theirs).items() <= snapshot(ours).items()
    assert contents(theirs) == contents(ours)


def test_crlf_checkout_gives_the_same_series(toy):
    toy.release()
    checkout = toy.checkout()
    write(checkout, {path: content.replace(b"\n", b"\r\n") for path, content in (FILES | PATCHED).items()})
    result = regenerate_series("toy", checkout)
    assert (result.written, result.removed, len(result.unchanged)) == ([], [], 3)


@pytest.mark.parametrize(
    ("edit", "given", "words"),
    [
        ({"src/model.py": b"def fit():\n    return 2\n"}, [], "src/model.py: upstream's line 2 was changed"),
        ({"src/model.py": b"    return 1\ndef fit():\n"}, [], "may only add lines"),
        ({"train.py": FILES["train.py"] + b"\nmore()\n"}, [], "line 6 .* no newline upstream"),
        ({"src/other.py": None}, [], "src/other.py was deleted"),
        ({"src/other.py": b"A = 1\n\0"}, ["Why."], "binary"),
        ({"src/other.py": b"A = 1\nB\n"}, [], "No reason is stated for src/other.py"),
        ({"src/other.py": b"A = 1\nB\n"}, ["src/typo.py=Why."], "src/typo.py, which is not edited"),
        ({"src/other.py": b"A = 1\nB\n"}, ["One.", "Two."], "Only one --reason"),
        ({}, [], "does not differ"),
    ],
)
def test_refusals_leave_the_series_and_the_checkout_alone(toy, edit, given, words):
    toy.release()
    checkout = toy.checkout()
    for path, content in edit.items():
        if content is None:
            (checkout / path).unlink()
        else:
            write(checkout, {path: content})
    before = snapshot(toy.root)
    with pytest.raises(UserError, match=words):
        regenerate_series("toy", checkout, given)
    assert snapshot(toy.root) == before


def test_a_file_that_is_missing_from_the_history_matters_only_when_edited(toy):
    checkout = toy.checkout()
    blob = git(checkout, "rev-parse", "HEAD:configs/base.yaml")
    (checkout / ".git/objects" / blob[:2] / blob[2:]).unlink()
    write(checkout, PATCHED | {"configs/base.yaml": b"width: 8\ndepth: 2\n"})
    with pytest.raises(UserError, match="lacks upstream's configs/base"):
        regenerate_series("toy", checkout, ["Why."])
    (checkout / "configs/base.yaml").unlink()
    regenerate_series("toy", checkout, ["Why."])
    assert list(read_series("toy")) == list(PATCHED)


def test_download_without_git_cannot_be_compared(toy):
    checkout = toy.checkout("origin/inner")
    shutil.rmtree(checkout / ".git")
    with pytest.raises(UserError, match="not a git checkout"):
        regenerate_series("toy", checkout)

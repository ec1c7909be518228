import errno
import hashlib
import itertools
import json
import os
import shutil
import signal
import time

import pytest

from mams_patches.errors import UserError
from mams_patches.upstream.checkouts import working_in
from mams_patches.upstream.patching import RECORD, apply_series, patch_status, revert_series
from support.series import FILES, NEXT_RELEASE, PATCHED, Toy, contents, git, in_a_fork, snapshot, write


@pytest.fixture
def toy(tmp_path, monkeypatch):
    toy = Toy(tmp_path, monkeypatch)
    toy.release()
    return toy


def state(checkout):
    return patch_status("toy", checkout).state


def refusal(action, checkout):
    before = snapshot(checkout)
    with pytest.raises(UserError) as caught:
        action("toy", checkout)
    assert snapshot(checkout) == before
    assert "\n" not in str(caught.value)
    return str(caught.value)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_apply_then_revert_keeps_bytes_and_modes(toy):
    checkout = toy.checkout()
    (checkout / "src/model.py").chmod(0o440)
    before = snapshot(checkout)
    assert state(checkout) == "unpatched"
    assert apply_series("toy", checkout) == list(PATCHED)
    assert contents(checkout) == FILES | PATCHED
    assert all(snapshot(checkout)[path][0] == mode for path, (mode, _) in before.items())
    assert state(checkout) == "patched"
    assert revert_series("toy", checkout) == list(PATCHED)
    assert snapshot(checkout) == before


@pytest.mark.parametrize("action", [apply_series, revert_series])
def test_a_second_run_and_a_dry_run_write_nothing(toy, action):
    def times():
        return {path: path.stat().st_mtime_ns for path in [checkout, *checkout.rglob("*")]}

    checkout = toy.checkout()
    if action is revert_series:
        apply_series("toy", checkout)
    before = times()
    assert action("toy", checkout, dry_run=True) == list(PATCHED)
    assert times() == before
    action("toy", checkout)
    before = times()
    assert action("toy", checkout) == []
    assert times() == before


def test_unrelated_changes_survive(toy):
    checkout = toy.checkout()
    mine = {"src/other.py": b"A = 2\n", "notes.txt": b"mine"}
    write(checkout, mine)
    apply_series("toy", checkout)
    later = {"extra/mine.py": b"kept"}
    write(checkout, later)
    revert_series("toy", checkout)
    assert contents(checkout) == FILES | mine | later


def test_crlf_checkout_gets_crlf_lines(toy):
    def crlf(files):
        return {path: content.replace(b"\n", b"\r\n") for path, content in files.items()}

    checkout = toy.checkout()
    write(checkout, crlf(FILES))
    apply_series("toy", checkout)
    assert contents(checkout) == crlf(FILES | PATCHED)
    revert_series("toy", checkout)
    assert contents(checkout) == crlf(FILES)


def test_mixed_line_ends_come_back_as_they_were(toy):
    checkout = toy.checkout()
    write(checkout, {"train.py": FILES["train.py"].replace(b"\n", b"\r\n", 2)})
    before = snapshot(checkout)
    assert "train.py" in apply_series("toy", checkout)
    revert_series("toy", checkout)
    assert snapshot(checkout) == before


@pytest.mark.parametrize("inside_a_repository", [False, True])
def test_download_without_git(toy, inside_a_repository):
    checkout = toy.checkout()
    shutil.rmtree(checkout / ".git")
    if inside_a_repository:
        git(checkout.parent, "init", "-q")
        toy.commit_all(checkout.parent)
    apply_series("toy", checkout)
    assert contents(checkout) == FILES | PATCHED
    assert patch_status("toy", checkout).commit is None
    revert_series("toy", checkout)
    assert contents(checkout) == FILES


def test_git_need_not_be_installed(toy, monkeypatch):
    checkout = toy.checkout()
    monkeypatch.setenv("PATH", "")
    assert apply_series("toy", checkout) == list(PATCHED)


def test_edited_target_is_refused_with_both_hashes(toy):
    checkout = toy.checkout()
    write(checkout, {"train.py": b"edited\n"})
    message = refusal(apply_series, checkout)
    assert all(part in message for part in ("train.py", sha256(b"edited\n"), sha256(FILES["train.py"])))
    assert state(checkout) == "edited"


@pytest.mark.parametrize("action", [apply_series, revert_series])
def test_edit_after_patching_is_not_lost(toy, action):
    checkout = toy.checkout()
    apply_series("toy", checkout)
    write(checkout, {"train.py": b"edited\n"})
    message = refusal(action, checkout)
    assert all(part in message for part in ("train.py", sha256(b"edited\n"), sha256(PATCHED["train.py"])))


def test_missing_target_and_a_file_in_the_way_are_refused(toy):
    checkout = toy.checkout()
    (checkout / "train.py").unlink()
    write(checkout, {"extra/deep/entry.py": b"mine\n"})
    message = refusal(apply_series, checkout)
    assert "train.py is missing" in message
    assert "expected no such file" in message


@pytest.mark.parametrize("edit", [{}, {"train.py": b"newer\n"}])
def test_wrong_commit_is_refused(toy, edit):
    checkout = toy.checkout()
    write(checkout, edit)
    other = toy.commit_all(checkout)
    message = refusal(apply_series, checkout)
    assert other in message and toy.commit in message
    for path, content in edit.items():
        assert all(part in message for part in (path, sha256(content), sha256(FILES[path])))
    assert state(checkout) == "wrong-commit"


def test_patches_may_be_committed(toy):
    checkout = toy.checkout()
    apply_series("toy", checkout)
    toy.commit_all(checkout)
    assert state(checkout) == "patched"
    git(checkout, "checkout", "-q", "--orphan", "unrelated")
    toy.commit_all(checkout)
    assert state(checkout) == "wrong-commit"
    revert_series("toy", checkout)
    assert contents(checkout) == FILES


def test_older_release_is_upgraded(toy):
    old, fresh = toy.checkout("old"), toy.checkout("fresh")
    apply_series("toy", old)
    toy.release(NEXT_RELEASE)
    assert state(old) == "outdated"
    assert sorted(apply_series("toy", old)) == ["extra/deep/entry.py", "src/other.py", "train.py"]
    apply_series("toy", fresh)
    assert contents(old) == FILES | NEXT_RELEASE
    assert snapshot(old) == snapshot(fresh)


def test_older_release_is_reverted_whatever_became_of_other_files(toy):
    checkout = toy.checkout()
    write(checkout, {"src/other.py": b"mine, and a target only in the next release\n"})
    before = snapshot(checkout)
    apply_series("toy", checkout)
    toy.release(NEXT_RELEASE)
    revert_series("toy", checkout)
    assert snapshot(checkout) == before


def test_a_record_of_format_1_reverts_without_any_series(toy):
    checkout = toy.checkout()
    shutil.rmtree(toy.series)
    patched = b"first\nA = 1\nlast\nvery last\n"
    entry = {"path": "src/other.py", "before": sha256(b"A = 1\n"), "after": sha256(patched), "added": [[1, 1], [3, 2]]}
    record = {"format": 1, "backbone": "toy", "files": [entry], "created_folders": []}
    write(checkout, {"src/other.py": patched, ".mams-patches.json": json.dumps(record).encode()})
    revert_series("toy", checkout)
    assert snapshot(checkout) == snapshot(toy.origin)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 2', "newer MAMS"),
        ('"toy"', '"other"', "patched for other"),
        ("{", "", "damaged"),
        ("train.py", "../train.py", "damaged"),
    ],
)
def test_unusable_record_is_refused(toy, old, new, words):
    checkout = toy.checkout()
    apply_series("toy", checkout)
    (checkout / RECORD).write_text((checkout / RECORD).read_text().replace(old, new))
    assert words in refusal(revert_series, checkout)


def test_git_apply_gives_the_same_checkout_and_can_be_reverted(toy):
    checkout = toy.checkout()
    git(checkout, "apply", "--unidiff-zero", *sorted(toy.series.iterdir()))
    assert contents(checkout) == FILES | PATCHED
    assert state(checkout) == "patched"
    revert_series("toy", checkout)
    assert contents(checkout) == FILES


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"+import hooks", b"+import other", "does not give the hash"),
        (b"+import hooks", b"-import model", "not an add-only patch"),
        (b"+1,1 @@", b"+1,1 @@ def main():", "not an add-only patch"),
        (b"Format: 1", b"Format: 2", "format 1"),
        (b"train.py", b"../train.py", "in the checkout"),
    ],
)
def test_damaged_last_patch_stops_the_whole_series(toy, old, new, words):
    patch = toy.series / "0003-train.patch"
    patch.write_bytes(patch.read_bytes().replace(old, new))
    assert words in refusal(apply_series, toy.checkout())


def test_backbone_without_a_series(toy):
    shutil.rmtree(toy.series)
    checkout = toy.checkout()
    assert "no patch series for toy" in refusal(apply_series, checkout)
    assert "no patch series for toy" in refusal(revert_series, checkout)
    assert state(checkout) == "no-series"


@pytest.mark.parametrize("folder", [".", "src"])
def test_read_only_checkout(toy, folder):
    checkout = toy.checkout()
    (checkout / folder).chmod(0o555)
    assert f"{checkout / folder} is read-only" in refusal(apply_series, checkout)
    assert state(checkout) == "unpatched"


def test_target_behind_a_link_is_refused(toy):
    checkout = toy.checkout()
    shutil.rmtree(checkout / "src")
    (checkout / "src").symlink_to(toy.origin / "src")
    assert "symbolic link" in refusal(apply_series, checkout)
    assert contents(toy.origin) == FILES


def before_write(monkeypatch, step, event):
    """Call `event` just before the write, rename or removal with this number."""
    steps = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            if next(steps) == step:
                event()
            return function(*arguments, **options)

        return call

    for name in ("fsync", "replace", "rmdir"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))


@pytest.fixture(params=["apply", "revert", "upgrade"])
def change(request, toy):
    """An action, a function that makes a checkout to start from, and the snapshot that the action should give."""
    start = toy.checkout("start")
    shutil.rmtree(start / ".git")
    if request.param != "apply":
        apply_series("toy", start)
    if request.param == "upgrade":
        toy.release(NEXT_RELEASE)
    action = revert_series if request.param == "revert" else apply_series
    numbers = itertools.count()

    def copy():
        return shutil.copytree(start, toy.root / f"copy {next(numbers)}")

    done = copy()
    action("toy", done)
    return action, copy, snapshot(done)


def signalled(action, checkout, step, number):
    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        before_write(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), number))
        action("toy", checkout)

    return in_a_fork(job)()


def test_after_sigkill_at_any_step_either_command_mends_the_checkout(toy, change):
    action, copy, _ = change
    patched = copy()
    apply_series("toy", patched)
    states = set()
    for step in itertools.count():
        checkout = copy()
        if (status := signalled(action, checkout, step, signal.SIGKILL)) == 0:
            break
        assert status == -signal.SIGKILL
        states.add(state(checkout))
        if state(checkout) == "patched":
            assert contents(patched).items() <= contents(checkout).items()
        twin = shutil.copytree(checkout, f"{checkout} twin")
        apply_series("toy", checkout)
        assert snapshot(checkout) == snapshot(patched)
        revert_series("toy", toy.root / twin)
        assert snapshot(toy.root / twin) == snapshot(toy.origin)
    assert states & {"partial", "outdated"}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_waits_until_the_series_is_whole(change, number, status):
    action, copy, done = change
    checkout = copy()
    assert signalled(action, checkout, 3, number) == status
    assert snapshot(checkout) == done


def test_an_error_at_any_step_leaves_the_old_files_or_the_new(change):
    def disk_full():
        raise OSError(errno.ENOSPC, "No space left on device")

    action, copy, done = change
    rolled_back = 0
    for step in range(12):
        checkout = copy()
        before = snapshot(checkout)
        with pytest.MonkeyPatch.context() as patch:
            before_write(patch, step, disk_full)
            try:
                action("toy", checkout)
            except UserError as error:
                assert "No space left" in str(error)
        if snapshot(checkout) == before:
            rolled_back += 1
        else:
            assert contents(checkout) == {path: text for path, (_, text) in done.items() if text and path != RECORD}
    assert rolled_back >= 4


def test_processes_take_turns(toy):
    checkout = toy.checkout()
    code = "from mams_tools.cli import main; main()"
    with working_in(checkout):
        processes = [toy.start(code, "apply-patches", "toy", "--checkout", checkout, "--json") for _ in range(2)]
        assert all("Waiting for another" in process.stderr.readline() for process in processes)
        time.sleep(0.05)
        assert contents(checkout) == FILES
    changed = [json.loads(process.communicate(timeout=60)[0])["changed"] for process in processes]
    assert sorted(changed) == [[], list(PATCHED)]
    assert contents(checkout) == FILES | PATCHED

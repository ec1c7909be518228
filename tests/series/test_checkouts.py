import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from mams_patches.errors import UserError
from mams_patches.upstream import patched_copy
from mams_patches.upstream.checkouts import fetch_checkout, find_checkout
from mams_patches.upstream.patched_copy import patched_checkout
from mams_patches.upstream.patching import apply_series
from support.series import FILES, NEXT_RELEASE, PATCHED, URL, Toy, contents, git, in_a_fork, snapshot, write


@pytest.fixture
def toy(tmp_path, monkeypatch):
    toy = Toy(tmp_path, monkeypatch)
    toy.release()
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{toy.origin.as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", URL)
    return toy


def test_search_order_skips_empty_folders(toy, monkeypatch):
    monkeypatch.setenv("MAMS_UPSTREAM_DIR", "chosen")
    (toy.root / "project/.gitmodules").touch()
    roots = ["chosen", "upstream", "project/upstream", "home/.cache/mams/upstream"]
    places = [toy.checkout(f"{root}/Toy") for root in roots]
    assert find_checkout("toy", toy.origin) == toy.origin
    for place in places:
        assert find_checkout("toy") == place
        shutil.rmtree(place)
        place.mkdir()
    with pytest.raises(UserError, match="`mams fetch toy`"):
        find_checkout("toy")


@pytest.mark.parametrize("path", ["typo", "origin/train.py"])
def test_a_bad_explicit_checkout_never_falls_back(toy, path):
    toy.checkout("upstream/Toy")
    with pytest.raises(UserError, match=f"{path}.*`mams fetch toy`"):
        find_checkout("toy", toy.root / path)


def test_patched_checkout_is_used_in_place(toy):
    checkout = toy.checkout()
    apply_series("toy", checkout)
    assert patched_checkout("toy", checkout) == checkout


def test_unpatched_checkout_is_copied_once_and_left_alone(toy):
    checkout = toy.checkout()
    checkout.chmod(0o555)
    before = snapshot(checkout)
    copy = patched_checkout("toy", checkout)
    assert copy.is_relative_to(toy.root / "cache")
    assert contents(copy) == FILES | PATCHED
    assert os.access(copy / "train.py", os.X_OK)
    assert not (copy / ".git").exists()
    assert snapshot(checkout) == before
    (copy / "marker").touch()
    assert (patched_checkout("toy", checkout) / "marker").exists()


def test_copy_follows_the_source_and_the_series(toy):
    checkout = toy.checkout()
    first = patched_checkout("toy", checkout)
    times = (checkout / "configs/base.yaml").stat()
    mine = {"configs/base.yaml": b"width: 9\n"}
    write(checkout, mine)
    os.utime(checkout / "configs/base.yaml", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert contents(patched_checkout("toy", checkout)) == FILES | mine | PATCHED
    apply_series("toy", checkout)
    toy.release(NEXT_RELEASE)
    assert contents(patched_checkout("toy", checkout)) == FILES | mine | NEXT_RELEASE
    assert contents(checkout) == FILES | mine | PATCHED
    assert contents(first) == FILES | PATCHED  # a running job may still use it


@pytest.mark.parametrize("path", ["train.py", "src/other.py"])
def test_damaged_copy_is_made_again(toy, path):
    checkout = toy.checkout()
    write(patched_checkout("toy", checkout), {path: b"damaged\n"})
    assert contents(patched_checkout("toy", checkout)) == FILES | PATCHED


def test_data_and_weights_are_linked(toy, monkeypatch):
    monkeypatch.setattr(patched_copy, "DATA_FOLDER_ENTRIES", 20)
    checkout = toy.checkout()
    write(checkout, {f"frames/{number}.txt": b"x" for number in range(30)})
    write(checkout, {"venv/pyvenv.cfg": b"", "venv/site.py": b""})
    for path in ("weights/model.bin", "src/model.bin", "captions.json"):
        write(checkout, {path: b""})
        os.truncate(checkout / path, 2**30)
    (checkout / "datasets").symlink_to("../../origin")
    copy = patched_checkout("toy", checkout)
    for path in ("frames", "venv", "weights", "src/model.bin", "captions.json", "datasets"):
        assert (copy / path).is_symlink() and (copy / path).samefile(checkout / path)
    write(checkout, {"frames/new.txt": b"x"})
    assert patched_checkout("toy", checkout) == copy


def test_cache_inside_the_checkout_is_not_copied_into_itself(toy, monkeypatch):
    checkout = toy.checkout()
    monkeypatch.setenv("MAMS_CACHE_DIR", str(checkout / "src/cache"))
    assert patched_checkout("toy", checkout) == patched_checkout("toy", checkout)


def test_refusal_names_the_original(toy):
    checkout = toy.checkout()
    write(checkout, {"train.py": b"edited\n"})
    with pytest.raises(UserError, match=f"{checkout}, train.py"):
        patched_checkout("toy", checkout)


def test_concurrent_callers_share_one_whole_copy_after_a_killed_one(toy):
    def killed():
        os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        patched_checkout("toy", checkout)

    checkout = toy.checkout()
    assert in_a_fork(killed)() == -signal.SIGKILL
    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(lambda _: contents(patched_checkout("toy", checkout)), range(6)))
    assert seen == [FILES | PATCHED] * 6
    assert len(list((toy.root / "cache/patched").iterdir())) == 1


@pytest.mark.parametrize("root", ["home/.cache/mams/upstream", "chosen here"])
def test_fetch_gets_the_pinned_commit_where_it_is_then_found(toy, monkeypatch, root):
    if root == "chosen here":
        monkeypatch.setenv("MAMS_UPSTREAM_DIR", root)
    write(toy.origin, {"train.py": b"upstream moved on\n"})
    toy.commit_all(toy.origin)
    fetched = fetch_checkout("toy")
    assert fetched.downloaded and fetched.checkout == find_checkout("toy") == toy.root / root / "Toy"
    assert git(fetched.checkout, "rev-parse", "HEAD") == toy.commit
    assert git(fetched.checkout, "status", "--porcelain") == ""
    apply_series("toy", fetched.checkout)
    assert not fetch_checkout("toy").downloaded
    assert contents(fetched.checkout) == FILES | PATCHED


def test_failed_fetch_leaves_nothing(toy):
    shutil.rmtree(toy.origin)
    with pytest.raises(UserError, match=f"Could not fetch {URL}"):
        fetch_checkout("toy", toy.root / "new/Toy")
    assert list((toy.root / "new").iterdir()) == []


def test_fetch_fills_an_empty_folder_and_overwrites_nothing(toy):
    (toy.root / "empty").mkdir()
    assert contents(fetch_checkout("toy", toy.root / "empty").checkout) == FILES
    write(toy.root, {"mine/notes.txt": b"mine"})
    with pytest.raises(UserError, match="holds something else"):
        fetch_checkout("toy", toy.root / "mine")
    assert contents(toy.root / "mine") == {"notes.txt": b"mine"}
    moved = toy.checkout()
    commit = toy.commit_all(moved)
    with pytest.raises(UserError, match=f"{commit}, expected {toy.commit}"):
        fetch_checkout("toy", moved)

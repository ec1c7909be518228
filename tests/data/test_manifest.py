import json

import numpy as np
import pytest

from mams_patches.data import text_files
from mams_patches.data.manifest import Clip, load_features, read_manifest, write_manifest
from mams_patches.errors import UserError

ROWS = '{"id": "a", "split": "train", "captions": ["a café"]}\n{"id": "7", "split": "val", "captions": ["b"]}\n'
CLIPS = [Clip("a", "train", ("a café",)), Clip("7", "val", ("b",))]


def read(tmp_path, content):
    (tmp_path / "m.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(tmp_path / "m.jsonl")


def test_round_trip_survives_a_move(tmp_path):
    def clips(root):
        return [Clip("a", "test", ("x", "y"), root / "v/a.mp4", root / "m/a.npy", 0.0, 2.5, "hi", "org/model")]

    write_manifest(tmp_path / "old/m/m.jsonl", clips(tmp_path / "old"))
    assert json.loads((tmp_path / "old/m/m.jsonl").read_text())["video"] == "../v/a.mp4"
    (tmp_path / "old").rename(tmp_path / "new")
    assert read_manifest(tmp_path / "new/m/m.jsonl") == clips(tmp_path / "new")


def test_manifest_in_a_linked_folder(tmp_path):
    (tmp_path / "disk/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk/deep")
    write_manifest(tmp_path / "link/m.jsonl", [Clip("a", None, ("x",), tmp_path / "a.mp4")])
    assert read_manifest(tmp_path / "link/m.jsonl")[0].video == tmp_path / "a.mp4"


@pytest.mark.parametrize(
    "content",
    [
        *(ROWS.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        ROWS.replace("\n", "\n\n  \n"),
        ROWS.replace('"7"', "7"),
        ROWS.replace('"7"', "7.0"),
        ROWS.replace('"id"', '"ID"').replace('"val"', '"Validate"'),
        ROWS.replace('"id"', '"format": 1, "video": null, "id"'),
        json.dumps([json.loads(line) for line in ROWS.splitlines()], indent=2),
    ],
)
def test_saved_another_way(tmp_path, content):
    assert read(tmp_path, content) == CLIPS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["a,café", "vid1 £5\nvid2 Ä\n", "a,l'été à Noël", "a,“llegó…” e “là…”", "v,a dog\n" * 50_000 + "w,“é”"],
    ids=len,
)
def test_one_accent_decides_in_a_short_file_and_at_the_end_of_a_long_one(text, encoding):
    assert text_files.TextFile.decode("a.csv", text.encode(encoding)).text == text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"id": "c", "captions": [], "format": 2}', "format 2 is newer.*Upgrade"),
        ('{"id": "a", "captions": []}', "id a is repeated.*line 1"),
        ('{"id": "c", "caption": "x"}', "no `captions`"),
        ('{"captions": []}', "id is missing"),
        ('{"id": "c", "captions": [1]}', "must be text"),
        ('{"id": "c", "captions": [], "split": "tset"}', "'tset' is not a split"),
        ('{"id": "c", "captions": [], "start": 3, "end": 2}', "ends at 2 s"),
        ('{"id": "c", "captions": [], "start": NaN}', "not a time"),
        ('{"id": "c", "captions": [], "video": 3}', "`video` must be text"),
        ('{"id": "c", "id": "d", "captions": []}', "key 'id' is repeated"),
        ('{"id": "c", "capt', "not valid JSON"),
        ("[]", "expected an object"),
        pytest.param(json.dumps({"id": "c", "captions": ["a" * 10_001]}), "limit of 10,000", id="long caption"),
        pytest.param("[" * 65 + "]" * 65, "limit of 64 levels", id="deep"),
        pytest.param("[" * 10**6, "limit of 64 levels", id="very deep"),
    ],
)
def test_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"m\.jsonl, line 3: .*{message}"):
        read(tmp_path, ROWS + row)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no clips"),
        (bytes(range(256)), "not a text file"),
        (ROWS.encode() + ROWS.encode("cp1252"), "line 1: a mix of encodings"),
        (ROWS.replace("café", "собака").encode("cp1251"), "line 1: .*another script"),
        (ROWS.encode("utf-16")[:-1], "line 2: not valid UTF-16"),
    ],
)
def test_unclear_encoding_is_not_guessed(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_file_size_limit(tmp_path):
    with (tmp_path / "m.jsonl").open("wb") as file:
        file.truncate(text_files.MAX_TEXT_BYTES + 1)
    with pytest.raises(UserError, match="limit of 1024 MiB"):
        read_manifest(tmp_path / "m.jsonl")


def test_features_load_as_float32(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(np.arange(6, dtype=">f2").reshape(3, 2)))
    rows = load_features(Clip("a", None, (), features=tmp_path / "a.npy", start=1.0, end=2.0))
    assert rows.dtype == np.float32 and rows.flags.writeable and rows.tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (np.zeros((0, 4)), r"shape \(0, 4\)"),
        (np.zeros(4), r"shape \(4,\)"),
        (np.array([[np.nan]]), "NaN"),
        (np.array([[1e300]]), "infinite"),
        (np.array([["a"]]), "not an array of numbers"),
        (np.array([[{}]], dtype=object), "not a .npy array of numbers"),
    ],
)
def test_bad_features_are_named(tmp_path, content, message):
    if isinstance(content, bytes):
        (tmp_path / "a.npy").write_bytes(content)
    elif content is not None:
        np.save(tmp_path / "a.npy", content)
    with pytest.raises(UserError, match=rf"a\.npy.*{message}"):
        load_features(Clip("a", None, (), features=tmp_path / "a.npy"))

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from mams_patches.data.manifest import Clip, load_features, read_manifest
from mams_patches.data.video import write_video
from mams_patches.errors import UserError
from mams_tools.prepare import annotation_files
from mams_tools.prepare.pipeline import Request, prepare_manifest

TABLE = 'video,split,caption\n1,train,"A man, in a café"\n1,train,He says “hi”\n2,test,A dog runs\n'
CLIPS = [Clip("1", "train", ("A man, in a café", "He says “hi”")), Clip("2", "test", ("A dog runs",))]
ROWS = [{"video": clip.id, "split": clip.split, "caption": text} for clip in CLIPS for text in clip.captions]


@pytest.fixture
def prepare(tmp_path):
    def run(content, name="c.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        run.report = prepare_manifest(Request("custom", [tmp_path / name], tmp_path / "m.jsonl", **options))
        return read_manifest(tmp_path / "m.jsonl")

    return run


def videos(folder, *names):
    for name in names:
        write_video(folder / "videos" / name, np.zeros((4, 16, 16, 3), np.uint8), 2)
    return folder / "videos"


SAVED = {
    "clean": TABLE,
    "bom": TABLE.encode("utf-8-sig"),
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "utf-16": TABLE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": TABLE.encode("utf-16-le"),
    "windows-1252": TABLE.encode("cp1252"),
    "semicolons": "video;split;caption\n1;train;A man, in a café\n1;train;He says “hi”\n2;test;A dog runs\n",
    "tabs": "video\tsplit\tcaption\n1\ttrain\tA man, in a café\n1\ttrain\tHe says “hi”\n2\ttest\tA dog runs",
    "header case": TABLE.replace("video,split,caption", "Video ID, SPLIT ,Caption"),
    "empty rows": TABLE.replace("\n", "\n\n,,\n"),
    "title": "Video captions, 2024;draft\n\n" + TABLE,
    "repeated header": TABLE.replace("\n2", "\nvideo,split,caption\n2"),
    "accents apart": TABLE.replace("é", "e\u0301"),
    "colour codes": TABLE.replace("A dog", "\x1b[32mA dog\x1b[0m"),
    "float ids": TABLE.replace("\n1", "\n1.0").replace("\n2", "\n2.0"),
    "extensions": TABLE.replace("\n1", "\n1.mp4", 1).replace("\n2", "\n2.AVI"),
    "line break in a cell": TABLE.replace("man, in", "man,\nin").replace("dog runs", "dog\rruns"),
    "split on one row": TABLE.replace("1,train,He", "1,,He"),
    "row numbers": 'id,video,split,caption\n7,1,train,"A man, in a café"\n8,1,train,He says “hi”\n9,2,test,A dog runs',
    "caption columns": 'id,split,caption 1,caption 2\n1,train,"A man, in a café",He says “hi”\n2,test,A dog runs,\n',
    "json": json.dumps(ROWS, indent=1),
    "jsonl with numeric ids": "\n".join(json.dumps(row | {"video": int(row["video"])}) for row in ROWS),
    "json by video": json.dumps({clip.id: {"split": clip.split, "captions": clip.captions} for clip in CLIPS}),
    "json under a key": json.dumps({"version": 2, "annotations": ROWS}),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(prepare, way):
    assert prepare(SAVED[way]) == CLIPS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("video,caption\na,one\nb,a man, a dog\n", "line 3: 3 cells under 2 columns"),
        ('video,caption\na,"one\nb,two\nc,three\n', "line 2: a quote is not closed"),
        ('video,caption\na,"one\nb,"two"\n', "line 2: a quote is not closed"),
        ("video,caption\na,one\n,two\n", "line 3: the id is missing"),
        ("video,caption\n#NAME?,one\n", "line 2: a spreadsheet has turned"),
        ("video,caption\n1.23457E+11,one\n", "line 2: a spreadsheet has turned"),
        ("video,caption,Video\na,b,c\n", "line 1: two columns are called video"),
        ("video;start;end;caption\na;1,250;2000;one\n", "line 2: the time 1,250 could be 1.250 or 1250"),
        ("video,split,caption\na,train,one\nb,,two\n", "line 3: b has no split"),
        ("video,split,caption\na,train,one\na.mp4,test,two\n", "line 3: the video a is in test, but also in train"),
        ("video,split,end,caption\na,train,1,one\na,val,2,two\n", "line 3: the video a is in val"),
        ("a,one\nb,two\n", "has no header"),
        ("\n", "is empty"),
        ("video,caption\na,o\0ne\n", "line 2: a NUL byte"),
        pytest.param("video,caption\na," + "x" * 5 * 2**20, "line 2: longer than the limit", id="long line"),
        ('{"a": ["one"], "a": ["two"]}', "line 1: the key 'a' is repeated"),
    ],
)
def test_ambiguity_names_file_line_and_cause(prepare, tmp_path, content, message):
    (tmp_path / "m.jsonl").write_text(old := '{"id": "a", "captions": ["the old manifest"]}\n')
    with pytest.raises(UserError, match=rf"c\.csv,? {message}"):
        prepare(content)
    assert (tmp_path / "m.jsonl").read_text() == old


def test_segments(prepare):
    clips = prepare("video;start;end;caption;transcript\na;0;2,5;one;hello\na;1:00;0:01:02.5;two;\na;;2.5;three;\n")
    assert clips == [
        Clip("a_0", "train", ("one", "three"), start=0, end=2.5, transcript="hello"),
        Clip("a_1", "train", ("two",), start=60, end=62.5),
    ]


def test_coco_captions(prepare, tmp_path):
    document = {
        "images": [{"id": 5, "file_name": "dog.mp4"}],
        "annotations": [{"id": 1, "image_id": 5, "caption": "one"}, {"id": 2, "image_id": 5, "caption": "two"}],
    }
    clips = prepare(json.dumps(document), videos=videos(tmp_path, "dog.mp4"))
    assert clips == [Clip("5", "train", ("one", "two"), tmp_path / "videos/dog.mp4")]


def test_seeded_split_is_by_video_and_ignores_row_order(prepare):
    rows = [f"v{n},{part},{part + 1},words\n" for n in range(50) for part in range(2)]

    def splits(rows, **options):
        clips = prepare("video,start,end,caption\n" + "".join(rows), **options)
        return {(clip.id.partition("_")[0], clip.split) for clip in clips}

    first = splits(rows)
    assert len(first) == 50
    assert [counts["videos"] for counts in prepare.report.splits.values()] == [40, 5, 5]
    assert splits(rows[::-1]) == first != splits(rows, seed=1)
    splits(rows, val_share=0, test_share=0.3)
    assert {name: counts["videos"] for name, counts in prepare.report.splits.items()} == {"train": 35, "test": 15}


def test_one_file_for_each_split(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("train", "validation"):
        (tmp_path / f"in/{name}.csv").write_text(f"video,caption\n{name[0]},words\n")
    prepare_manifest(Request("custom", [tmp_path / "in"], tmp_path / "m.jsonl"))
    assert [(clip.id, clip.split) for clip in read_manifest(tmp_path / "m.jsonl")] == [("t", "train"), ("v", "val")]


def test_names_are_matched_to_files(prepare, tmp_path):
    folder = videos(tmp_path, "007.mp4", "deep/a.b.mkv", "cats/1.mp4", "dogs/1.mp4", "x.mp4")
    names = ["7", "a.b", "cats\\1.mp4", "C:\\data\\dogs\\1.mp4", "videos/x.mp4", "birds/1.mp4"]
    clips = prepare("video,caption\n" + "".join(f"{name},words\n" for name in names) + "silent,\n", videos=folder)
    found = [clip.video.relative_to(folder).as_posix() for clip in clips]
    assert found == ["007.mp4", "deep/a.b.mkv", "cats/1.mp4", "dogs/1.mp4", "x.mp4"]
    assert prepare.report.left_out == {"missing": ["birds/1"], "bad": [], "uncaptioned": ["silent"], "unlisted": []}
    with pytest.raises(UserError, match=r"line 2: 1 could be .*cats/1\.mp4 or .*dogs/1\.mp4"):
        prepare("video,caption\n1,words\n", videos=folder)
    with pytest.raises(UserError, match=r"x\.mp4 is in test, but also in train"):
        prepare("video,split,caption\nx,train,words\nvideos/x,test,words\n", videos=folder)
    with pytest.raises(UserError, match="none of the annotated videos"):
        prepare("video,caption\nnothing,words\n", videos=folder)


def test_folder_of_features(prepare, tmp_path):
    (folder := tmp_path / "f").mkdir()
    np.save(folder / "1.mp4.npy", np.ones((3, 2)))
    np.save(folder / "2.npy", np.full((3, 2), np.inf))
    with pytest.raises(UserError, match=r"2\.npy holds NaN.*--skip-bad"):
        prepare(TABLE, features=folder)
    [clip] = prepare(TABLE, features=folder, skip_bad=True)
    assert clip.features == folder / "1.mp4.npy" and load_features(clip).shape == (3, 2)
    assert prepare.report.left_out["bad"] == ["2"]
    np.save(folder / "2.npy", np.ones((3, 5)))
    with pytest.raises(UserError, match=r"is 2 wide but .* is 5 wide"):
        prepare(TABLE, features=folder)


def test_annotations_are_never_overwritten(prepare, tmp_path):
    with pytest.raises(UserError, match="would overwrite"):
        prepare(SAVED["json"], name="m.jsonl")
    with pytest.raises(UserError, match="would overwrite"):
        prepare_manifest(Request("custom", [tmp_path], tmp_path / "m.jsonl"))
    assert (tmp_path / "m.jsonl").read_text() == SAVED["json"]


def test_archive_limits_and_damage(prepare, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("c.csv", TABLE + "\n" * 2000)
        archive.writestr("__MACOSX/._c.csv", b"\0\5")
    data = (tmp_path / "a.zip").read_bytes()
    assert prepare(data, name="a.zip") == CLIPS
    with pytest.raises(UserError, match="cannot read the zip"):
        prepare(data[:100], name="a.zip")
    monkeypatch.setattr(annotation_files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to more than the limit"):
        prepare(data, name="a.zip")
    monkeypatch.setattr(annotation_files, "MAX_ARCHIVE_MEMBERS", 1)
    with pytest.raises(UserError, match="more than 1 files"):
        prepare(data, name="a.zip")


def test_command_counts_missing_and_bad_videos(mams, tmp_path):
    folder = videos(tmp_path, "good.mp4", "cut.mkv")
    (folder / "cut.mkv").write_bytes((folder / "cut.mkv").read_bytes()[:-40])
    (tmp_path / "a.csv").write_text("video,split,caption\ngood,train,one\ngood,train,two\n")
    (tmp_path / "b.csv").write_text("video,split,caption\ncut,train,one\ngone,test,one\n")
    command = ["prepare", "custom", "--annotations", "a.csv", "b.csv", "--videos", "videos", "--out", "m.jsonl"]
    [line] = mams(*command, status=2, cwd=tmp_path).stderr.splitlines()
    assert "cut.mkv is truncated" in line and "--skip-bad" in line and not (tmp_path / "m.jsonl").exists()
    result = json.loads(mams(*command, "--skip-bad", "--json", cwd=tmp_path).stdout)
    assert result["splits"] == {"train": {"videos": 1, "clips": 1, "captions": 2}}
    assert (result["missing"], result["bad"]) == (["gone"], ["cut"])
    assert "not found: 1\n  gone\n" in mams(*command, "--skip-bad", cwd=tmp_path).stdout


def test_neither_prepare_nor_score_imports_torch(tmp_path):
    videos(tmp_path, "a.mp4")
    (tmp_path / "p.jsonl").write_text('{"id": "a", "caption": "one"}')
    code = (
        "import sys; from mams_tools.cli import app;"
        "app('prepare custom --annotations p.jsonl --videos videos --out m.jsonl'.split(), standalone_mode=False);"
        "app('score p.jsonl --references m.jsonl --metrics rouge_l --tokenizer none'.split(), standalone_mode=False);"
        "print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "100.00" in done.stdout and done.stdout.endswith("False\n"), done.stderr

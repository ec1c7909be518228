"""MSVD, MSR-VTT and YouCook2, in made-up miniatures of their formats and in the real annotations."""

import io
import json
import os
import pickle
import zipfile
from collections import defaultdict

import numpy as np
import pytest

from mams_patches.data.manifest import Clip, load_features, read_manifest
from mams_patches.data.video import read_frames, write_video
from mams_patches.errors import UserError
from mams_tools.prepare import msvd
from mams_tools.prepare.annotation_files import AnnotationFile
from mams_tools.prepare.pipeline import Request, prepare_manifest
from mams_tools.prepare.safe_pickle import load_pickle


@pytest.fixture
def prepare(tmp_path):
    def run(dataset, files, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        paths = [tmp_path / name for name in files]
        run.report = prepare_manifest(Request(dataset, paths, tmp_path / "m.jsonl", **options))
        return read_manifest(tmp_path / "m.jsonl")

    return run


def counted(report, what="videos"):
    return {split: counts[what] for split, counts in report.splits.items()}


MAPPING = "-a_b_5_15 vid1200\nc_1_2 vid1201\nd_3_4 vid1301\n"
MSVD_CLIPS = [
    Clip("-a_b_5_15", "train", ("a squirrel eats", "it is # one")),
    Clip("c_1_2", "val", ("a dog runs",)),
    Clip("d_3_4", "test", ("a cat",)),
]
DESCRIPTIONS = "# About\n#\n\n-a_b_5_15 a squirrel eats\n-a_b_5_15 it is # one\nc_1_2 a dog\rruns\nd_3_4 a cat\n"
CORPUS = (
    "VideoID,Start,End,WorkerID,Language,Description\r\n-a_b,5,15,1,English,a squirrel eats\r\n"
    '-a_b,5,15,1,German,ein Tier\r\n-a_b,5,15,1,English,it is # one\r\nc,1,2,1,English,"a dog\rruns"\r\n'
    "c,1,2,1,English,\r\nd,3,4,1,english.,a cat\r\nnever_released,0,9,1,English,a ghost\r\n"
)
NUMBERED = "vid1200\ta squirrel eats\nvid1200\tit is # one\nvid1201\ta dog runs\nvid1301\ta cat\n"
LISTS = {"train_list.txt": "-a_b_5_15.avi", "val_list.txt": "c_1_2\n", "test_list.txt": "d_3_4\r\n"}


@pytest.mark.parametrize("captions", [DESCRIPTIONS, CORPUS, NUMBERED])
def test_msvd_editions_with_the_mapping(prepare, captions):
    assert prepare("msvd", {"captions.txt": captions, "youtube_mapping.txt": MAPPING}) == MSVD_CLIPS
    assert prepare.report.left_out["unlisted"] == (["never_released_0_9"] if captions == CORPUS else [])


@pytest.mark.parametrize("captions", [DESCRIPTIONS, CORPUS])
def test_msvd_with_split_lists(prepare, captions):
    assert prepare("msvd", {"captions.txt": captions, **LISTS}) == MSVD_CLIPS


def test_msvd_editions_are_not_added_together(prepare, caplog):
    assert prepare("msvd", {"a.txt": NUMBERED, "b.txt": DESCRIPTIONS, "map.txt": MAPPING}) == MSVD_CLIPS
    assert "b.txt: 3 clips have captions in an earlier file" in caplog.text


def test_msvd_videos_under_either_name(prepare, tmp_path):
    for name in ("vid1200.avi", "c_1_2.avi"):
        write_video(tmp_path / "v" / name, np.zeros((2, 16, 16, 3), np.uint8), 2)
    clips = prepare("msvd", {"a.txt": NUMBERED, "map.txt": MAPPING}, videos=tmp_path / "v")
    assert [clip.video.name for clip in clips] == ["vid1200.avi", "c_1_2.avi"]
    assert prepare.report.left_out["missing"] == ["d_3_4"]


def test_msvd_split_from_the_order_of_all_1970_names(prepare, caplog):
    lines = [f"n{n:04}_0_1 words\n" for n in reversed(range(1970))]
    splits = {clip.id[:5]: clip.split for clip in prepare("msvd", {"All.txt": "".join(lines)})}
    assert [splits[name] for name in ("n1199", "n1200", "n1299", "n1300")] == ["train", "val", "val", "test"]
    assert {clip.split for clip in prepare("msvd", {"All.txt": "".join(lines[1:])})} == {None}
    assert "get no split" in caplog.text


def test_msvd_corpus_is_narrowed_to_the_1970_videos_on_disk():
    corpus = "VideoID,Start,End,Description\n" + "".join(f"n{n:04},0,1,words\n" for n in range(1972))
    found = msvd.read([AnnotationFile("corpus.csv", corpus.encode())], [f"n{n:04}_0_1" for n in range(2, 1972)])
    assert found.unlisted == ["n0000_0_1", "n0001_0_1"]
    assert [entry.split for entry in found.entries] == ["train"] * 1200 + ["val"] * 100 + ["test"] * 670


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": DESCRIPTIONS, **LISTS, "val_list.txt": "d_3_4"}, r"test_list\.txt, line 1: .* also in val"),
        ({"a.txt": DESCRIPTIONS + "stray words\n"}, r"a\.txt, line 8: 'stray' is not an MSVD clip"),
        ({"a.txt": DESCRIPTIONS, "ids.txt": "c_1_2"}, "named after a split"),
        ({"a.txt": NUMBERED, **LISTS}, "the file that maps their names"),
        ({"a.txt": NUMBERED, "map.txt": MAPPING + "e_0_1 vid1201"}, "line 4: vid1201 is mapped to both"),
        ({"map.txt": MAPPING}, "no captions"),
    ],
)
def test_msvd_mistakes(prepare, files, message):
    with pytest.raises(UserError, match=message):
        prepare("msvd", files)


def msrvtt(**splits):
    videos = [{"video_id": name, "split": split, "start time": 90, "end time": 99} for name, split in splits.items()]
    return json.dumps({"videos": videos, "sentences": [{"video_id": name, "caption": name} for name in splits]})


def test_msrvtt_json_and_zip(prepare):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("readme.txt", "MSR-VTT")
        archive.writestr("category.txt", "music\t0")
        archive.writestr("info.json", msrvtt(video0="train", video1="validate"))
    clips = prepare("msrvtt", {"a.zip": packed.getvalue(), "b.json": msrvtt(video2="test", video6513=None)})
    splits = {"video0": "train", "video1": "val", "video2": "test", "video6513": "val"}
    assert clips == [Clip(name, split, (name,)) for name, split in splits.items()]


def test_msrvtt_9k_and_1k_lists(prepare):
    files = {
        "MSRVTT_data.json": msrvtt(video0="train", video1="validate", video2="test", video3="test", video4="test"),
        "MSRVTT_train.9k.csv": "video_id\nvideo0\nvideo1\nvideo2\n",
        "MSRVTT_JSFUSION_test.csv": "key,vid_key,video_id,sentence\nret0,msr3,video3,a retrieval query\n",
    }
    splits = {"video0": "train", "video1": "train", "video2": "train", "video3": "test"}
    assert prepare("msrvtt", files) == [Clip(name, split, (name,)) for name, split in splits.items()]
    assert prepare.report.left_out["unlisted"] == ["video4"]


def test_msrvtt_video_in_two_splits(prepare):
    with pytest.raises(UserError, match=r"b\.json.*video0 is in test, but also in train"):
        prepare("msrvtt", {"a.json": msrvtt(video0="train"), "b.json": msrvtt(video0="test")})


def steps(*segments):
    return [{"segment": segment, "id": n, "sentence": f"step {n}"} for n, segment in enumerate(segments)]


YOUCOOK2 = json.dumps(
    {
        "database": {
            "-a": {"subset": "training", "annotations": steps([1, 3], [6, 20])},
            "b": {"subset": "validation", "annotations": steps([0, 2])},
        }
    }
)


def univl_data(protocol=4):
    def video(**columns):
        return {name: np.array(values, dtype=object) for name, values in columns.items()}

    first = video(start=[1, np.float64(6)], end=[3, 20], text=["step 0", "step 1"], transcript=["hello", "NONE"])
    return pickle.dumps({"-a": first, "b": video(start=[0], end=[2], text=["step 0"], transcript=["bye"])}, protocol)


def test_youcook2_segments_are_cut_by_time(prepare, tmp_path):
    seconds = np.broadcast_to(np.arange(8, dtype=np.uint8)[:, None, None, None], (8, 16, 16, 3))
    write_video(tmp_path / "v/training/101/-a.mkv", seconds, 1)
    clips = prepare("youcook2", {"y.json": YOUCOOK2}, videos=tmp_path / "v")
    seen = {c.id: read_frames(c.video, 2, start=c.start, end=c.end).pixels[:, 0, 0, 0].tolist() for c in clips}
    assert seen == {"-a_0": [1, 2], "-a_1": [6, 7]}
    assert prepare.report.splits == {"train": {"videos": 1, "clips": 2, "captions": 2}}
    assert prepare.report.left_out["missing"] == ["b"]


@pytest.mark.parametrize("with_json", [True, False])
def test_youcook2_from_univl_pickles(prepare, tmp_path, with_json):
    rows = np.arange(8, dtype=np.float16)[:, None]
    (tmp_path / "features.pickle").write_bytes(pickle.dumps({"-a": rows, "b": rows + 100}))
    lists = {"y_train.csv": "video_id,feature_file\n-a,-a\n", "y_val.csv": "video_id,feature_file\nb,b\n"}
    files = {"data.pickle": univl_data(), **({"y.json": YOUCOOK2} if with_json else lists)}
    clips = prepare("youcook2", files, features=tmp_path / "features.pickle")
    assert [(c.id, c.split, c.captions, c.transcript, load_features(c)[:, 0].tolist()) for c in clips] == [
        ("-a_0", "train", ("step 0",), "hello", [1, 2, 3]),
        ("-a_1", "train", ("step 1",), None, [6, 7]),
        ("b_0", "val", ("step 0",), "bye", [100, 101, 102]),
    ]


def test_segment_after_the_last_feature_row(prepare, tmp_path):
    (tmp_path / "f").mkdir()
    np.save(tmp_path / "f/-a.npy", np.ones((5, 2)))
    with pytest.raises(UserError, match="5 rows, but -a_1 starts at 6 s"):
        prepare("youcook2", {"y.json": YOUCOOK2}, features=tmp_path / "f")


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_arrays_load_unchanged(protocol):
    grid = np.arange(6).reshape(2, 3)
    arrays = {"c": grid.astype("f4"), "f": np.asfortranarray(grid), "big": grid.astype(">f8"), "none": np.zeros((0, 3))}
    arrays |= {"text": np.array(["é", "bc"]), "objects": np.array(["a", np.str_("b"), np.int64(2)], dtype=object)}
    loaded = load_pickle(io.BytesIO(pickle.dumps(defaultdict(list, arrays), protocol)), "a.pickle")
    assert {name: array.tolist() for name, array in loaded.items()} == {k: v.tolist() for k, v in arrays.items()}


@pytest.mark.parametrize("as_features", [True, False])
def test_pickle_cannot_run_code(prepare, tmp_path, as_features):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps({"b": np.array([MakesFolder()], dtype=object)})
    (tmp_path / "f.pickle").write_bytes(data)
    with pytest.raises(UserError, match=r"asks to run \w+\.mkdir"):
        if as_features:
            prepare("youcook2", {"y.json": YOUCOOK2}, features=tmp_path / "f.pickle")
        else:
            prepare("youcook2", {"y.json": YOUCOOK2, "data.pickle": data})
    assert not (tmp_path / "ran").exists()


def test_pickle_cannot_reach_numpy_itself():
    class OverRawBytes:
        def __reduce__(self):
            return np.ndarray, ((1,), np.dtype(object), bytes(8))

    for data in (pickle.dumps({"a": OverRawBytes()}), univl_data()[:-20], b""):
        with pytest.raises(UserError, match="damaged, or not a pickle of plain arrays"):
            load_pickle(io.BytesIO(data), "a.pickle")


@pytest.mark.parametrize(
    ("dataset", "what", "expected"),
    [
        ("msvd", "videos", {"train": 1200, "val": 100, "test": 670}),
        ("msrvtt", "videos", {"train": 6513, "val": 497, "test": 2990}),
        ("youcook2", "clips", {"train": 10_337, "val": 3492}),
    ],
)
def test_real_annotations(real_data, tmp_path, dataset, what, expected):
    report = prepare_manifest(Request(dataset, [real_data / "annotations" / dataset], tmp_path / "m.jsonl"))
    assert counted(report, what) == expected


def test_order_of_real_msvd_names_gives_the_official_split(real_data, prepare):
    official = {
        name: split
        for split in ("test", "val", "train")
        for name in (real_data / f"annotations/msvd/{split}_list.txt").read_text().split()
    }
    clips = prepare("msvd", {"AllVideoDescriptions.txt": "".join(f"{name} words\n" for name in official)})
    assert {clip.id: clip.split for clip in clips} == official


def test_real_msvd_corpus_gives_the_raw_references(real_data, tmp_path):
    paths = [real_data / "annotations/msvd" / name for name in ("video_corpus_test.csv", "youtube_mapping.txt")]
    prepare_manifest(Request("msvd", paths, tmp_path / "m.jsonl"))
    assert set(read_manifest(tmp_path / "m.jsonl")) == set(read_manifest(real_data / "scores/msvd-test-raw.jsonl"))

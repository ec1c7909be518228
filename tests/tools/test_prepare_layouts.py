"""Made-up miniatures of the layouts in which captions are published."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mams_patches.data.manifest import read_manifest
from mams_patches.data.video import write_video
from mams_patches.errors import UserError
from mams_tools.prepare import media
from mams_tools.prepare.pipeline import Request, prepare_manifest

DOG, WET, CAT = "A dog runs", "It's wet, and shakes", "A cat sleeps"
VIDEO = object()


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat(*texts, role="from", text="value", speakers=("human", "gpt")):
    return [{role: speakers[n % 2], text: words} for n, words in enumerate(texts)]


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Writes the files into in/, and gives that folder as the annotations."""
    monkeypatch.chdir(tmp_path)

    def run(files, **options):
        for name, content in files.items():
            (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
            if content is VIDEO:
                write_video(path, np.zeros((8, 16, 16, 3), np.uint8), 2)
                options.setdefault("videos", Path("in"))
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content))
        run.report = prepare_manifest(Request("custom", [Path("in")], Path("m.jsonl"), **options))
        run.notes = " ".join(run.report.notes)
        return read_manifest(Path("m.jsonl"))

    return run


def found(clips):
    return {clip.video.relative_to(Path("in").resolve()).as_posix(): clip for clip in clips}


WHOLE = {
    "python list": table(["video", "captions"], ["dog", [DOG, WET]], ["cat", [CAT]]),
    "json list": table(["video", "captions"], ["dog", json.dumps([DOG, WET])], ["cat", CAT]),
    "numpy list": table(["video", "captions"], ["dog", np.array([DOG, WET])], ["cat", repr(np.array([CAT]))]),
    "wrapped numpy list": table(["video", "caption"], ["dog", f"[{DOG!r}\n {WET!r}]"], ["cat", [np.str_(CAT)]]),
    "tuple with a gap": table(["video", "caption"], ["dog", (DOG, WET)], ["cat", [CAT, float("nan")]]),
    "word processor": table(["video", "caption"], ["dog", f"[‘{DOG}’, “{WET}”]"], ["cat", f"[\xa0{CAT!r}]"]),
    "numbered columns": table(["video_id", 0, 1], ["dog", DOG, WET], ["cat", CAT, ""]),
    "prompt": table(["video", "prompt"], ["dog", DOG], ["dog", WET], ["cat", CAT]),
    "webvid": table(["videoid", "name", "page_dir"], ["dog", DOG, 1], ["dog", WET, 1], ["cat", CAT, 2]),
    "openvid": table(
        ["video", "caption", "frame", "fps", "seconds"], ["dog", [DOG, WET], 9, 3, 3], ["cat", CAT, 9, 3, 3]
    ),
    "charades": table(["id", "script", "descriptions"], ["dog", "Run", f"{DOG};{WET}"], ["cat", "Nap", CAT]),
    "mplug-2": lines({"video_id": "dog.mp4", "golden_captions": [DOG, WET]}, {"video_id": "cat.mp4", "caption": CAT}),
    "vatex": [{"videoID": "dog", "enCap": [DOG, WET], "chCap": ["狗"]}, {"videoID": "cat", "enCap": [CAT]}],
    "cap": [{"path": "dog.mp4", "cap": [DOG, WET]}, {"path": "cat.mp4", "cap": [CAT]}],
    "answers": [
        {"video": "dog", "prompt": "Say", "answer": [DOG, WET]},
        {"video": "cat", "prompt": "?", "response": CAT},
    ],
    "llava": [
        {"video": "dog.mp4", "conversations": chat("<video>\nDescribe it.", DOG, "What colour?", "Brown")},
        {"video": "dog.mp4", "conversations": chat("And then?", WET)},
        {"video": "cat.mp4", "conversations": chat("Describe it.", CAT)},
    ],
    "messages": [
        {
            "videos": ["dog.mp4"],
            "messages": chat("?", DOG, role="role", text="content", speakers=("user", "assistant")),
        },
        {"video": ["dog/1.jpg", "dog/2.jpg"], "conversations": str(chat("?", WET))},
        {
            "messages": [
                {"role": "system", "content": "Be brief"},
                {"role": "user", "content": [{"type": "video", "path": "cat.mp4"}, {"type": "text", "text": "?"}]},
                {"role": "assistant", "content": [{"type": "text", "text": CAT}]},
            ]
        },
    ],
    "map of objects": {"dog": [{"id": 1, "caption": DOG}, {"id": 2, "caption": WET}], "cat": [{"caption": CAT}]},
    "map of coco rows": {"dog": [{"image_id": "dog", "caption": [DOG, WET]}], "cat": [{"image_id": "cat", "cap": CAT}]},
    "any key": {"name": "Pets", "pets": [{"video": "dog", "text": [DOG, WET]}, {"video": "cat", "text": CAT}]},
    "pandas columns": {"video": {"0": "dog", "1": "cat"}, "caption": {"0": [DOG, WET], "1": CAT}},
    "lists as columns": {"video": ["dog", "dog", "cat"], "caption": [DOG, WET, CAT]},
}


@pytest.mark.parametrize("layout", WHOLE)
def test_captions_of_whole_videos(prepare, layout):
    clips = prepare({"c.csv": WHOLE[layout]})
    assert [(clip.id, clip.captions, clip.end) for clip in clips] == [("dog", (DOG, WET), None), ("cat", (CAT,), None)]


@pytest.mark.parametrize(
    "caption", ["[music] A man sings [applause]", "[2024]", "(laughs)", '("Hi")', '["Hi"] he says', "[...]", "[1, 2]"]
)
def test_a_caption_in_brackets_is_text(prepare, caption):
    [clip] = prepare({"c.csv": table(["video", "caption"], ["a", caption])})
    assert clip.captions == (caption,)


SPANS, CLOCKS = [[0, 5], [5, 15]], [["0:00:00.000", "0:00:05.000"], ["0:00:05.000", "0:00:15.000"]]
STEPS = [{"id": 0, "segment": SPANS[0], "sentence": DOG}, {"id": 1, "segment": SPANS[1], "sentence": WET}]
SEGMENTS = {
    "activitynet": {"dog": {"duration": 16, "timestamps": [*SPANS, [15, 16]], "sentences": [DOG, f" {WET}", ""]}},
    "youcook2": {"database": {"dog": {"subset": "training", "video_url": "x", "annotations": STEPS}}},
    "one row": {"video": "dog.mp4", "annotations": STEPS},
    "events": [{"video": "dog", "events": [{"start": 0, "end": 5, "text": DOG}, {"start": 5, "end": 15, "text": WET}]}],
    "howto100m": {"dog": {"start": [0, 5], "end": [5, 15], "text": [DOG, WET]}},
    "tacos": {"dog.avi": {"timestamps": [[0, 50], [50, 150]], "sentences": [DOG, WET], "fps": 10, "num_frames": 160}},
    "didemo": [
        {"video": "dog.m4v", "description": DOG, "times": [[3, 3], [0, 0], [0, 0]], "num_segments": 6},
        {"video": "dog.m4v", "description": WET, "times": [[1, 2], [1, 1], [1, 2]], "num_segments": 6},
    ],
    "panda-70m": table(["videoID", "url", "timestamp", "caption"], ["dog", "x", CLOCKS, [DOG, WET]]),
    "numpy times": table(["video", "timestamps", "sentences"], ["dog", np.array(SPANS, float), np.array([DOG, WET])]),
    "ranges": table(["video", "timestamp", "caption"], ["dog", "00:00-00:05", DOG], ["dog", "5 --> 15", WET]),
    "whole file with a url": table(
        ["path", "url", "span", "text"], ["dog", "x", [0, 5], DOG], ["dog", "x", [5, 15], WET]
    ),
    "internvid": table(
        ["YoutubeID", "Start_timestamp", "End_timestamp", "Caption"], ["dog", *CLOCKS[0], DOG], ["dog", *CLOCKS[1], WET]
    ),
    "charades-sta": f"dog 0.0 5.0##{DOG}\ndog 5 15##{WET}\n",
}


@pytest.mark.parametrize("layout", SEGMENTS)
def test_each_caption_keeps_its_times(prepare, layout):
    clips = prepare({"c.txt": SEGMENTS[layout]})
    assert [(c.id, c.start, c.end, c.captions) for c in clips] == [("dog_0", 0, 5, (DOG,)), ("dog_1", 5, 15, (WET,))]


CAPTIONS = [{"idx": "1", "content": "A frame", "time_stamp": "0.0"}, {"idx": "-1", "content": DOG}]
MSRVTT = {"video_id": "dog", "url": "x", "category": 3, "start time": 61, "end time": 65}
WITHOUT_TIMES = {
    "sharegpt4video": [{"video_path": "dog.mp4", "timestamp": CLOCKS[1], "captions": CAPTIONS}],
    "miradata": table(
        ["clip_id", "video_id", "timestamp", "file_path", "short_caption", "dense_caption"],
        [7.1, "x", CLOCKS[1], "dog.mp4", "A dog", DOG],
    ),
    "msr-vtt rows": [MSRVTT | {"caption": DOG}],
    "msr-vtt lists": {"videos": [MSRVTT], "sentences": [{"video_id": "dog", "caption": DOG}]},
    "frames": table(["video", "start_frame", "end_frame", "caption"], ["dog", 3, 90, DOG]),
    "a date": table(["video", "timestamp", "stop", "caption"], ["dog", "2024-03", "Main Street", DOG]),
    "shots": [{"video": "dog", "caption": DOG, "segments": SPANS}],
    "speech": [{"video": "dog", "caption": DOG, "segments": [{"start": 1, "end": 2, "text": "Sit"}]}],
}


@pytest.mark.parametrize("layout", WITHOUT_TIMES)
def test_times_that_are_not_used_are_named(prepare, caplog, layout):
    [clip] = prepare({"c.txt": WITHOUT_TIMES[layout]})
    assert (clip.start, clip.end, clip.captions) == (None, None, (DOG,))
    assert "times" in prepare.notes and prepare.report.notes == caplog.messages


ROWS = {name: [{"video": name, "caption": "Words"}] for name in "abc"}
ALL_ROWS = [row for rows in ROWS.values() for row in rows]
SPLIT = {
    "keys": {"c.json": {"info": {"year": 1}, "train": ROWS["a"], "validation": ROWS["b"], "test": ROWS["c"]}},
    "keys over maps": {
        "c.json": {"data": {"train": {"a": ["Words"]}, "val_1": {"b": "Words"}, "test": {"c": "Words"}}}
    },
    "folders": {
        "train/metadata.csv": "file_name,text\na,W",
        "dev/metadata.jsonl": lines(*ROWS["b"]),
        "test/x.json": ROWS["c"],
    },
    "lists": {"c.json": ALL_ROWS, "train.txt": "a.mp4\n", "val_ids.json": ["b"], "testlist.txt": "c"},
    "one file of lists": {"c.json": ALL_ROWS, "splits.json": {"train": ["a"], "val": ["b"], "test": ["c"]}},
    "partition": {"c.csv": "video,partition,caption\na,train,W\nb,dev,W\nc,test,W"},
    "paths": {"metadata.csv": "file_name,text\ntrain/a.mp4,W\nvalidation/b.mp4,W\ntest/c.mp4,W"},
    "headings": {
        f"{n}.json": {"split": s, "data": ROWS[n]} for n, s in zip("abc", ("train", "val", "test"), strict=True)
    },
    "coco": {
        "c.json": {
            "videos": [{"id": n, "file_name": "abc"[n], "split": s} for n, s in enumerate(("train", "val", "test"))],
            "annotations": [{"video_id": n, "caption": "Words"} for n in range(3)],
        }
    },
    "karpathy": {
        "c.json": {
            "images": [
                {"filename": name, "split": split, "sentences": [{"raw": "Words", "tokens": ["words"]}]}
                for name, split in zip("abc", ("train", "val", "test"), strict=True)
            ]
        }
    },
}


@pytest.mark.parametrize(
    ("rows", "cure"),
    [("video,caption\na,A dog\nb,A cat\n", "--val-share"), ("video,caption,split\na,A dog,train\n", "split `val`")],
)
def test_an_empty_val_split_is_named(prepare, caplog, rows, cure):
    prepare({"c.csv": rows})
    assert "val split is empty" in caplog.text and cure in prepare.notes


@pytest.mark.parametrize("layout", SPLIT)
def test_splits_are_kept(prepare, layout):
    clips = prepare(SPLIT[layout], val_share=0, test_share=0)
    assert {clip.id[-1]: clip.split for clip in clips} == {"a": "train", "b": "val", "c": "test"}
    assert prepare.notes == ""


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"c.csv": "video,is_test,caption\na,1,W"}, "`istest` looks like a split"),
        ({"c.csv": "video,group,caption\na,test,W"}, "`group` looks like a split"),
        ({"c.json": {"splits": {"test": ["a"]}, "data": ROWS["a"]}}, "`splits` looks like a split"),
        ({"test.json": ROWS["a"], "more.json": ROWS["b"]}, "test.json: its name says test, but"),
        ({"c.json": ROWS["a"] + ROWS["b"], "train/a.mp4": VIDEO, "test/b.mp4": VIDEO}, "has a folder for each split"),
        ({"c.csv": "video,start,duration,caption\na,1,2,W"}, "`duration` is not used"),
        ({"c.json": WHOLE["vatex"]}, "read from `encap`, not `chcap`"),
        ({"c.json": WHOLE["llava"]}, "only the first answer"),
    ],
)
def test_what_is_not_used_is_named(prepare, files, note):
    prepare(files)
    assert note in prepare.notes


def test_videos_may_be_called_as_splits_are(prepare):
    clips = prepare({"c.json": {"train": ["A train passes"], "test1": {"caption": DOG}, "data": [CAT]}})
    assert [(clip.id, *clip.captions) for clip in clips] == [("train", "A train passes"), ("test1", DOG), ("data", CAT)]


def test_a_csv_of_our_captions_loses_its_guard(prepare):
    [clip] = prepare({"c.csv": "video,start,end,caption,module,times\n./-a.mp4,,,'-5 degrees,small,0.5"})
    assert (clip.id, clip.captions) == ("-a", ("-5 degrees",))


def test_an_id_with_grouped_digits_finds_its_file(prepare):
    assert list(found(prepare({"c.csv": 'videoid,name\n"70,001",Words', "70001.mp4": VIDEO}))) == ["70001.mp4"]


def test_activitynet_with_two_validation_files(prepare):
    def video(name, spans, *sentences):
        return {name: {"timestamps": spans, "sentences": sentences}}

    files = {
        "train.json": video("v_abcdefghijk", [[0, 2], [3, 1]], CAT, "Backwards"),
        "val_1.json": video("v_dog", [[0, 2], [2, 4]], DOG, WET),
        "val_2.json": video("v_dog", [[0, 2]], "Again"),
        "train/abcdefghijk.mp4": VIDEO,
        "val/v_dog.mkv": VIDEO,
    }
    with pytest.raises(UserError, match=r"video v_abcdefghijk: the segment ends at 1 s.*--skip-bad"):
        prepare(files)
    clips = prepare(files, skip_bad=True)
    assert [(clip.split, clip.captions) for clip in clips] == [
        ("train", (CAT,)),
        ("val", (DOG, "Again")),
        ("val", (WET,)),
    ]
    assert prepare.report.left_out["bad"] == ["v_abcdefghijk from 3 to 1 s"]


def test_vatex_ids_cut_only_whole_videos(prepare):
    rows = [{"videoID": f"{name * 11}_000001_000003", "enCap": [DOG]} for name in "ab"]
    clips = prepare({"c.json": rows, f"{'a' * 11}_000001_000003.mp4": VIDEO, f"{'b' * 11}.mp4": VIDEO})
    assert [(clip.start, clip.end) for clip in clips] == [(None, None), (1, 3)] and "whole video" in prepare.notes


def test_videofolder_with_one_name_in_two_splits(prepare):
    files = {"test/metadata.csv": f"file_name,text\n1.mp4,{CAT}", "test/1.mp4": VIDEO}
    assert [clip.split for clip in prepare(files)] == ["test"]
    clips = found(prepare(files | {"train/metadata.csv": f"file_name,text\n1.mp4,{DOG}", "train/1.mp4": VIDEO}))
    assert {name: (clip.split, *clip.captions) for name, clip in clips.items()} == {
        "test/1.mp4": ("test", CAT),
        "train/1.mp4": ("train", DOG),
    }


def test_a_file_beside_each_video(prepare):
    texts = {"train/1.txt": "[Loud] A dog\nruns\n", "test/1.txt": CAT, "train/test_tube.txt": WET, "train/mute.txt": ""}
    texts |= {"train/license_plate.txt": "A car", "train/own.json": {"caption": DOG, "url": "x"}}
    videos = {Path(name).with_suffix(".mp4"): VIDEO for name in texts}
    clips = found(prepare(texts | videos | {"train/gone.txt": DOG, "test/1.json": {"caption": CAT}}))
    assert {name: (clip.split, *clip.captions) for name, clip in clips.items()} == {
        "train/1.mp4": ("train", "[Loud] A dog runs"),
        "test/1.mp4": ("test", CAT),
        "train/test_tube.mp4": ("train", WET),
        "train/license_plate.mp4": ("train", "A car"),
        "train/own.mp4": ("train", DOG),
    }
    assert (prepare.report.left_out["missing"], prepare.report.left_out["uncaptioned"]) == (
        ["train/gone"],
        ["train/mute"],
    )


def test_two_lists_are_paired_by_line(prepare):
    files = {"videos.txt": "videos/b.mp4\nvideos/c.mp4\nvideos/a.mp4\n\n", "prompts.txt": f"{WET}\n\n{CAT}"}
    clips = found(prepare(files | {"videos/a.mp4": VIDEO, "videos/b.mp4": VIDEO}))
    assert {name: clip.captions for name, clip in clips.items()} == {"videos/b.mp4": (WET,), "videos/a.mp4": (CAT,)}
    with pytest.raises(UserError, match=r"videos\.txt has 3 lines, but .*prompts\.txt has 2"):
        prepare({"prompts.txt": f"{WET}\n{CAT}\n"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("film,words\na,W", "no header.*'film,words'.*--video-column and --caption-column"),
        ([{"video": "a", "words": "W"}], "item 1: no `caption` among video, words.*--caption-column"),
        ([{"film": "a", "caption": "W"}], "item 1: no `video` among film, caption.*--video-column"),
        ([{"video": "a", "question": "Who?", "answer": "Him"}], "no `caption`"),
        ({"a": {"timestamps": SPANS, "sentences": [DOG, WET, CAT]}}, "video a: 2 segments but 3 captions"),
        (table(["video", "caption"], ["a", "['It's wet', 'A dog']"]), "line 2: the list .* cannot be read"),
        (table(["video", "caption"], ["a", "['A' 'B' ... 'Y' 'Z']"]), "line 2: the list .* was shortened"),
        ({"train": ROWS["a"], "extra": ROWS["b"]}, "'extra' is not a split"),
        ({"train": [ROWS["a"][0] | {"split": "test"}]}, "its split is test, but it stands under train"),
        ({"video": "a", "question": "Who?", "answer": "Him"}, "no `caption`"),
        ({"train": [{"film": "a", "caption": "W"}], "test": [{"film": "b", "caption": "W"}]}, "--video-column"),
        ([{"videos": ["a.mp4", "b.mp4"], "caption": "W"}], "names 2 videos"),
    ],
)
def test_refusals(prepare, content, message):
    with pytest.raises(UserError, match=message):
        prepare({"c.csv": content})


DOGS, CATS = [{"video": "dog", "caption": DOG}], [{"video": "cat", "caption": CAT}]


@pytest.mark.parametrize(
    "files",
    [
        {"trainset.json": DOGS, "testset.json": CATS},
        {"TrainData.json": DOGS, "TestData.json": CATS},
        {"trainset/metadata.jsonl": lines(*DOGS), "testset/metadata.jsonl": lines(*CATS)},
        {"c.json": {"train_data": DOGS, "test_data": CATS}},
    ],
)
def test_a_split_within_a_longer_name_is_kept(prepare, files):
    assert {clip.id: clip.split for clip in prepare(files)} == {"dog": "train", "cat": "test"}


@pytest.mark.parametrize(
    "files",
    [
        {"c.json": [{"video": "dog", "query": "Describe it.", "answer": DOG}]},
        {"c.json": [{"video": v, "prompt": "Describe it.", "response": r} for v, r in (("a", None), ("dog", DOG))]},
        {"c.json": {"pets": [{"id": "dog", "caption": DOG}]}},
        {"c.csv": table(["video", "caption", "timestamp", "segment"], ["dog", DOG, "20230105-120000", "2-1"])},
        {"dog.mp4": VIDEO, "dog.txt": DOG, "metadata.csv": table(["file_name", "text"], ["dog.mp4", DOG])},
    ],
)
def test_what_stands_beside_a_caption_adds_nothing(prepare, files):
    assert [(clip.id, clip.captions, clip.end) for clip in prepare(files)] == [("dog", (DOG,), None)]


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"c.json": [DOGS[0] | {"cut": [0, 50]}]}, "cut"),
        ({"c.json": [DOGS[0] | {"metadata": {"start": 1}}]}, "start"),
        ({"c.json": [DOGS[0] | {"metadata": {"split": "test"}}]}, "split"),
        ({"c.json": [{"video": "a", "caption": [DOG, WET, CAT], "segments": SPANS}]}, "segments"),
        ({"dog.mp4": VIDEO, "dog.txt": DOG, "dog.json": {"split": "test"}}, "split"),
    ],
)
def test_times_and_splits_that_lie_deeper_are_named(prepare, files, key):
    prepare(files)
    assert f"`{key}`" in prepare.notes


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"subject": DOG, "tags": ["video", "text"], "camera": {"pan": 1}}, indent=2),
        json.dumps({"caption": DOG, "split": "test"}),
        json.dumps([{"start": 0, "end": 1, "caption": DOG}]),
        json.dumps([DOG, WET]),
        '{"subject": "A dog',
    ],
)
def test_a_sidecar_that_holds_json_is_one_caption(prepare, text):
    clips = prepare({"a.mp4": VIDEO, "a.txt": text, "b.mp4": VIDEO, "b.txt": CAT, "gone.txt": text})
    assert [(clip.captions, clip.start) for clip in clips] == [((" ".join(text.split()),), None), ((CAT,), None)]
    assert prepare.report.left_out["missing"] == ["gone"]


@pytest.mark.parametrize("in_table", [False, True])
def test_names_with_leading_dots(prepare, in_table, caplog):
    names = ["...and then", ".NET basics", "...more/a"]
    rows = [(name, DOG) for name in names]
    texts = {"c.csv": table(["video", "caption"], *rows)} if in_table else {f"{name}.txt": DOG for name in names}
    strays = {"._c.csv": "\0", ".settings.json": "{", ".old/b.mp4": VIDEO, ".old/b.txt": CAT}
    clips = found(prepare(texts | strays | {f"{name}.mp4": VIDEO for name in names}))
    assert {name: clip.captions for name, clip in clips.items()} == {f"{name}.mp4": (DOG,) for name in names}
    assert "unless you name them: in/.old" in caplog.text


def test_a_sidecar_of_tags_is_no_header(prepare):
    assert prepare({"a.mp4": VIDEO, "a.txt": "cat, video, text"})[0].captions == ("cat, video, text",)


def test_a_mistyped_column_is_refused_beside_a_right_one(command, tmp_path):
    (tmp_path / "c.csv").write_text("video,a,b\ndog,A,B")
    with pytest.raises(UserError, match="no row has a `typo`"):
        columns = ("--caption-column=a", "--caption-column=typo")
        command("prepare", "custom", "--annotations", tmp_path / "c.csv", "--out", tmp_path / "m.jsonl", *columns)


def test_chosen_columns_and_a_short_report(command, prepare):
    prepare({"c.csv": "video,caption\n0,W", "0.mp4": VIDEO})
    Path("c.csv").write_text(
        table(["id", "Film", "caption", "Short", "Long"], *([f"c{n}", n, "No", DOG, WET] for n in range(99)))
    )
    arguments = ["prepare", "custom", "--annotations", "c.csv", "--videos", "in", "--out", "m.jsonl"]
    arguments += ["--video-column", "Film", "--caption-column", "short", "--caption-column", "Long"]
    assert "not found: 98\n  1, 2, 3, 4, 5 and 93 more (--json lists all)\nWrote" in command(*arguments)
    assert len(json.loads(command(*arguments, "--json"))["missing"]) == 98
    assert [(clip.id, clip.captions) for clip in read_manifest(Path("m.jsonl"))] == [("c0", (DOG, WET))]


def test_frames_animations_and_rare_containers_yield_to_a_video(tmp_path):
    pictures = [Image.new("RGB", (16, 16), (grey,) * 3) for grey in (0, 200)]
    for name in ("clip/1.jpg", "clip/2.jpg", "frames.01/1.png", "frames.01/2.png", "cover/1.jpg", "still.webp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pictures[0].save(tmp_path / name)
    for name in ("moving.webp", "clip.webp"):
        pictures[0].save(tmp_path / name, save_all=True, append_images=pictures[1:])
    for name in ("clip.mp4", "clip.mxf", "master.mxf", "old.avi.mp4"):
        (tmp_path / name).touch()
    index, entry = media.VideoIndex(tmp_path), media.Entry("", "", "")
    paths = {
        name: index.find(entry, name) for name in ("clip", "frames.01", "moving", "master", "old", "still", "cover")
    }
    assert [path and path.name for path in paths.values()] == [
        *("clip.mp4", "frames.01", "moving.webp", "master.mxf", "old.avi.mp4"),
        *(None, None),
    ]

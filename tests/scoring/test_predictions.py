import json
from pathlib import Path

import pytest

from mams_patches.data.manifest import Clip
from mams_patches.data.predictions import read_predictions
from mams_patches.errors import UserError

CAPTIONS = {"-dog": "- A dog, running", "cat": ""}
ROWS = [{"id": f"clips/{name}.mp4", "video": f"clips/{name}.mp4", "caption": text} for name, text in CAPTIONS.items()]
SHAPES = {
    "csv": 'video_id,caption\n-dog,"- A dog, running"\ncat,\n',
    "tsv": "Video\tPrediction\n-dog.mp4\t['- A dog, running']\ncat.mp4\t\n",
    "guarded csv": "id,video,caption,start,end\n'-dog.mp4,'-dog.mp4,\"'- A dog, running\",,\ncat.mp4,cat.mp4,,,\n",
    "csv of paths": 'video,start,end,caption,module\n./-dog.mp4,,,"\'- A dog, running",small\ncat.mp4,,,,large\n',
    "map of text": CAPTIONS,
    "map of lists": {name: [text] for name, text in CAPTIONS.items()},
    "map of objects": {name: {"caption": text} for name, text in CAPTIONS.items()},
    "map of rows": {name: [{"pred": text, "caption": "The reference"}] for name, text in CAPTIONS.items()},
    "caption --json": {"captions": ROWS},
    "caption --out": "\n".join(json.dumps(row | {"start": None, "end": None, "times": [0.5, 1.5]}) for row in ROWS),
}
CLIPS = [
    Clip("1", None, (), Path("/data/cats/2.mp4")),
    Clip("2", None, (), Path("/data/dogs/2.mp4")),
    Clip("3", None, (), Path("/data/1.mp4")),
    Clip("first", None, (), Path("/data/film.mp4"), start=0, end=2.5),
    Clip("second", None, (), Path("/data/film.mp4"), start=2.5, end=4),
    Clip("talk_0", None, (), start=1, end=2),
]


@pytest.fixture
def read(tmp_path):
    def run(content, clips):
        (tmp_path / "p.txt").write_text(content if isinstance(content, str) else json.dumps(content))
        return read_predictions(tmp_path / "p.txt", clips).captions

    return run


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(read, shape):
    assert read(SHAPES[shape], [Clip(name, None, ()) for name in CAPTIONS]) == CAPTIONS


@pytest.mark.parametrize(
    ("video", "start", "end", "clip"),
    [
        ("elsewhere/cats/2.mp4", None, None, "1"),
        ("C:\\dogs\\2.mp4", None, None, "2"),
        ("1.mp4", None, None, "3"),
        ("film.mp4", 0, 2.5, "first"),
        ("/data/film.mp4", 2.504, 4, "second"),
        ("cut/second.mp4", None, None, "second"),
        ("talk.mp4", 1, 2, "talk_0"),
        ("film.mp4", 0, 3, "film.mp4 from 0 to 3 s"),
    ],
)
def test_a_video_and_times_find_their_clip(read, video, start, end, clip):
    row = {"id": video, "video": video, "start": start, "end": end, "caption": "Words"}
    assert read({"captions": [row]}, CLIPS) == {clip: "Words"}


def test_dense_captioning_results(read):
    results = {"film": [{"timestamp": [2.5, 4], "sentence": "B"}, {"timestamp": [0, 2.5], "sentence": "A"}]}
    assert read({"version": "1", "results": results}, CLIPS) == {"first": "A", "second": "B"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("video,caption\nbirds/2.mp4,W", r"line 2: birds/2\.mp4 could be any of the clips 1, 2"),
        ("video,caption\nfilm.mp4,W", r"line 2: film\.mp4 is a whole video, but the references are segments"),
        ({"1": ["A", "B"]}, "id '1': 2 captions for one clip"),
        ({"captions": []}, "has no predictions"),
        ("1,W", "neither JSON nor a table"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content, CLIPS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"id": 1, "pred": None, "caption": "Reference"}], {"1": ""}),
        ([{"id": 1, "caption": "Reference"}, {"id": 2, "pred": "W", "caption": "Reference"}], {"1": "", "2": "W"}),
        ("id,caption,generated_text\n1,Reference,W", {"1": "W"}),
        ("id,caption,pred\n1,W,3", {"1": "W"}),
    ],
)
def test_a_reference_or_a_class_is_not_scored(read, content, expected):
    assert read(content, CLIPS) == expected


@pytest.mark.parametrize(
    ("content", "warning"),
    [("id,caption,output\n1,A,B", "and not `output`"), ("id,video,caption\n1,1.mp4,W", "name different clips")],
)
def test_a_doubtful_reading_gets_a_warning(read, caplog, content, warning):
    read(content, CLIPS)
    assert warning in caplog.text

import json
import os
import shutil

import pytest

from mams_patches.files import write_json, write_json_lines

MANIFEST = [
    {"id": "1", "split": "test", "captions": ["a dog runs fast", "A dog runs fast!"]},
    {"id": "2", "split": "test", "captions": ["two cats sleep here"]},
    {"id": "3", "split": "val", "captions": ["someone cooks"]},
    {"id": "4", "split": "train", "captions": ["someone sings"]},
]
HALF_RIGHT = [
    {"id": "1", "caption": "A dog runs fast.", "module": "small"},
    {"id": "2", "caption": "nothing", "module": "large"},
]


@pytest.fixture
def score(mams, tmp_path):
    """Run `mams score` with no Java on the path."""
    write_json_lines(tmp_path / "m.jsonl", MANIFEST)
    environment = {**os.environ, "PATH": str(tmp_path), "JAVA_HOME": ""}

    def run(rows, *options, references="m.jsonl", status=0):
        if rows is not None:
            write_json_lines(tmp_path / "p.jsonl", rows)
        command = ["score", "p.jsonl", "--references", references, *options]
        return mams(*command, status=status, cwd=tmp_path, env=environment)

    return run


def test_scores_the_split_that_the_predictions_cover(score):
    done = score(HALF_RIGHT, "--json")
    result = json.loads(done.stdout)
    assert (result["rouge_l"], result["cider"]) == pytest.approx((50, 500))  # CIDEr runs to 1000
    assert (result["meteor"], result["small_share"], result["split"], result["clips"]) == (None, 0.5, "test", 2)
    assert "METEOR was not computed: Java was not found" in done.stderr
    assert "only 2 videos" in result["warnings"][0] and result["warnings"][0] in done.stderr


def test_whole_manifest_and_one_video(score):
    everything = [{"id": row["id"], "caption": row["captions"][0]} for row in MANIFEST]
    result = json.loads(score(everything, "--json", "--metrics", "ROUGE-L").stdout)
    assert (result["rouge_l"], result["cider"], result["small_share"], result["clips"]) == (100, None, None, 4)
    assert "CIDEr is meaningless" in score(everything[2:3]).stderr


def test_coco_files_and_ids_with_an_extension(score, tmp_path):
    annotations = [{"id": 9, "image_id": int(row["id"]), "caption": c} for row in MANIFEST[:2] for c in row["captions"]]
    write_json(tmp_path / "coco.json", {"images": [{"id": 1}, {"id": 2}], "annotations": annotations})
    results = [{"id": 7, "image_id": 1, "caption": "a dog runs fast"}, {"image_id": "2.mp4", "caption": ""}]
    write_json(tmp_path / "p.jsonl", results)
    assert "ROUGE-L    50.00" in score(None, references="coco.json").stdout


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (HALF_RIGHT[:1], [], "test split of m.jsonl: 1 missing (2)"),
        ([*HALF_RIGHT, {"id": "4", "caption": ""}], ["--split", "test"], "1 extra (4)"),
        ([*HALF_RIGHT, {"id": 1, "caption": ""}], [], "p.jsonl, line 3: the id 1 is repeated"),
        (HALF_RIGHT, ["--split", "val"], "1 missing (3); 2 extra (1, 2)"),
        ([{"id": "1", "caption": "", "format": 2}], [], "format 2 is newer"),
        (HALF_RIGHT, ["--metrics", "spice"], "no metric called 'spice'"),
    ],
)
def test_mistakes_get_one_line(score, rows, options, message):
    done = score(rows, *options, status=2)
    [line] = done.stderr.splitlines()
    assert message in line and done.stdout == ""


def test_against(score, tmp_path):
    write_json_lines(tmp_path / "other.jsonl", [{"id": "2", "caption": ""}, {"id": "1", "caption": ""}])
    result = json.loads(score(HALF_RIGHT, "--against", "other.jsonl", "--json").stdout)
    assert result["against"]["rouge_l"] == 0
    # Two clips can be drawn as neither, one or both of the one that differs.
    assert result["differences"]["rouge_l"] == {"value": 50, "low": 0, "high": 100}
    assert result["differences"]["meteor"] is None
    assert "+50.00  [+0.00, +100.00]" in score(HALF_RIGHT, "--against", "other.jsonl").stdout


@pytest.mark.skipif(not shutil.which("java"), reason="no Java")
@pytest.mark.parametrize(
    ("name", "known"),
    [
        pytest.param("msvd-test", [51.10, 33.54, 70.55, 77.67], marks=pytest.mark.slow),
        ("msvd-test-raw", [51.04, 33.13, 70.01, 77.34]),
    ],
)
def test_known_values(mams, real_data, name, known):
    folder = real_data / "scores"
    done = mams("score", folder / "scn-msvd-test.jsonl", "--references", folder / f"{name}.jsonl", "--json")
    result = json.loads(done.stdout)
    assert [round(result[metric], 2) for metric in ("bleu4", "meteor", "rouge_l", "cider")] == known

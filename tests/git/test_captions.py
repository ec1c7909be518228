"""What a run writes, and what it says before it trains."""

import json
from pathlib import Path

import pytest

from mams_patches.data.manifest import read_manifest
from mams_patches.models.text import read_tokenizer
from support.backbones import micro
from support.captions import recaptioned
from support.data import CAPTIONS
from support.runs import evaluate, train_long, untrained

WRITTEN = (
    'A man\'s "T-shirt" [SEP] 3.5',
    "sóng vỗ गिटार น้ำ",
    "パンダ 고양이 🐼",
    "一只长颈鹿在草地上慢慢地走然后停下来吃树上的叶子",
)


def tiny(**settings):
    git = micro("git")
    del git.settings["max_words"]
    git.settings.update(settings)
    return git


@pytest.fixture(scope="module")
def data(manifests, tmp_path_factory):
    return recaptioned(manifests("videos"), tmp_path_factory.mktemp("data") / "m.jsonl", WRITTEN)


@pytest.fixture(scope="module")
def learnt(data, tmp_path_factory):
    return train_long(
        tiny(), data, tmp_path_factory.mktemp("learnt"), "baseline", steps=100, learning_rate=0.01, dropout=0
    )


def test_learnt_captions_come_back_as_they_were_written(data, learnt):
    result = evaluate(learnt, "val", metrics=["rouge_l"], tokenizer="none")
    rows = map(json.loads, Path(result["predictions"]).read_bytes().splitlines())
    assert {row["id"]: (row["caption"],) for row in rows} == {
        clip.id: clip.captions for clip in read_manifest(data) if clip.split == "val"
    }
    assert learnt.settings["max_words"] == len(WRITTEN[3])


def test_a_given_max_words_stays_and_cut_captions_are_counted(data, tmp_path, caplog):
    run, *_ = untrained(tiny(max_words=20), data, tmp_path / "run")
    assert run.settings["max_words"] == 20
    assert caplog.messages == [
        "warning: 4 of 16 training captions are cut at 20 tokens; the longest needs max_words=24"
    ]


def test_a_run_from_another_warns_of_new_characters(manifests, learnt, tmp_path, caplog):
    data = recaptioned(manifests("videos"), tmp_path / "m.jsonl", ["A shirt", "man's 🐼", "gas", "A Ж"])
    untrained(tiny(), data, tmp_path / "run", weights=str(learnt.folder))
    assert "4 of 16 training captions will not come back as written: 'A Ж' becomes 'A'" in caplog.text


def test_pretrained_weights_keep_their_vocabulary_and_learn_the_spelling(manifests, tmp_path, caplog):
    start, *_ = untrained(tiny(), manifests("videos"), tmp_path / "start")
    (start.assets / "spelling.json").unlink()
    tokens = (start.assets / "vocab.txt").read_text() + "-\n'\n"
    (start.assets / "vocab.txt").write_text(tokens)
    data = recaptioned(manifests("videos"), tmp_path / "m.jsonl", ["A frog's T-shirt", "Blue", "rôle", "A 🐼"])
    run, *_ = untrained(tiny(), data, tmp_path / "run", weights=str(start.assets))
    tokenizer = read_tokenizer(run.assets)
    assert (run.assets / "vocab.txt").read_text() == tokens
    assert tokenizer.decode(tokenizer.encode("a frog ' s t - shirt role")) == "A frog's T-shirt rôle"
    assert "4 of 16 training captions will not come back as written: 'A 🐼' becomes 'A'" in caplog.text


def test_a_val_split_that_is_empty_or_small_is_named(manifests, tmp_path, caplog):
    data = recaptioned(manifests("videos"), tmp_path / "m.jsonl", CAPTIONS, ["train", "test"])
    untrained(tiny(), manifests("videos"), tmp_path / "with-val")
    untrained(tiny(), data, tmp_path / "knowingly", checkpoint="last")
    assert caplog.messages == []
    untrained(tiny(), data, tmp_path / "empty")
    untrained(tiny(), manifests("videos"), tmp_path / "small", checkpoint="best")
    empty, small = caplog.messages
    assert "has no val clips" in empty and "so few val clips (4)" in small

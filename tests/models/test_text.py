"""Captions on their way to token ids and back."""

import json

import pytest

from mams_patches.errors import UserError
from mams_patches.models.text import (
    FROM_CAPTIONS,
    SPECIAL,
    Spelling,
    UpstreamText,
    build_vocabulary,
    read_tokenizer,
    write_exact_vocabulary,
    write_vocabulary,
)
from support.data import CAPTIONS

RESTORABLE = [
    "A man's dog wears a T-shirt.",
    'The 3.5 inch disk (a "floppy") costs $1,000',
    "sóng vỗ vào cầu gỗ",
    "एक आदमी गिटार बजा रहा है",
    "แมวกินน้ำ",
    "パンダが笹を食べている",
    "고양이가 물을 마신다",
    "一只长颈鹿在草地上慢慢地走，然后停下来睡觉。",
    "one family 👨‍👩‍👧 waves ❤️",
    "it prints [SEP] and [unused3]",
]
WRITTEN = [*RESTORABLE, "so\u0301ng", "## ##a # a##b ▁x", "a - b , c ' s", "Bill pays the bill, BILL", "x" * 300]


@pytest.mark.parametrize("words", [1, 2000])
def test_an_exact_vocabulary_loses_nothing(tmp_path, words):
    write_exact_vocabulary(tmp_path, WRITTEN, words)
    tokenizer = read_tokenizer(tmp_path)
    ids = [tokenizer.encode(caption) for caption in WRITTEN]
    assert [tokenizer.decode(each) for each in ids] == WRITTEN
    assert min(map(min, ids)) >= len(SPECIAL)

    write_exact_vocabulary(tmp_path / "again", WRITTEN[::-1], words)
    assert read_tokenizer(tmp_path / "again").tokens == tokenizer.tokens


@pytest.mark.parametrize("words", [3, 2000])
def test_plain_words_have_the_ids_that_bert_would_give_them(tmp_path, words):
    write_exact_vocabulary(tmp_path / "exact", CAPTIONS, words)
    write_vocabulary(tmp_path / "vocab.txt", FROM_CAPTIONS, CAPTIONS, words)
    exact, bert = read_tokenizer(tmp_path / "exact"), read_tokenizer(tmp_path)
    assert exact.tokens == build_vocabulary(CAPTIONS, words)
    assert list(map(exact.encode, CAPTIONS)) == list(map(bert.encode, CAPTIONS))


@pytest.mark.parametrize("spelling", [None, Spelling(), Spelling(exact=True)])
def test_no_reserved_token_is_written(tmp_path, spelling):
    size = write_vocabulary(tmp_path / "vocab.txt", FROM_CAPTIONS, CAPTIONS, 100)
    if spelling:
        spelling.write(tmp_path)
    tokenizer = read_tokenizer(tmp_path)
    reserved = [*range(len(SPECIAL)), size]
    assert tokenizer.decode([*reserved, *tokenizer.encode("blue water"), *reserved]) == "blue water"
    assert tokenizer.decode(reserved) == ""


def test_an_uncased_vocabulary_writes_as_the_training_captions_did(tmp_path):
    write_vocabulary(tmp_path / "vocab.txt", FROM_CAPTIONS, RESTORABLE, 2000)
    Spelling.learn(RESTORABLE).write(tmp_path)
    tokenizer = read_tokenizer(tmp_path)
    assert [tokenizer.decode(tokenizer.encode(caption)) for caption in RESTORABLE] == RESTORABLE


def test_new_words_are_joined_unless_the_training_captions_keep_them_apart():
    split = "a girl ' s x - ray ( 2 . 5 cm ) , 10 : 30 狗 跑"
    assert Spelling.learn(CAPTIONS).restore(split) == "a girl's x-ray (2.5 cm), 10:30 狗跑"
    assert Spelling.learn(["a t - shirt , a cap"]).restore("an x - ray , a girl ' s") == "an x - ray , a girl's"


@pytest.mark.parametrize(
    ("record", "message"), [({"format": 2}, "newer release"), ({"format": 1, "x": 1}, "damaged"), ([], "damaged")]
)
def test_an_unreadable_spelling_is_refused(tmp_path, record, message):
    (tmp_path / "spelling.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=message):
        Spelling.read(tmp_path)


@pytest.mark.parametrize(("vocabulary", "is_benchmark"), [(FROM_CAPTIONS, True), ("bert", False)])
def test_upstreams_text_stays_where_published_scores_depend_on_it(tmp_path, caplog, vocabulary, is_benchmark):
    captions = ["a man's dog", "a t-shirt", "Dogs", "blue water"]
    write_vocabulary(tmp_path / "vocab.txt", FROM_CAPTIONS, captions, 100)
    UpstreamText(FROM_CAPTIONS).prepare(captions, tmp_path, is_benchmark=False)
    assert Spelling.read(tmp_path) and not caplog.messages

    UpstreamText(vocabulary, max_words=6, own_tokens=2).prepare(captions, tmp_path, is_benchmark=is_benchmark)
    assert Spelling.read(tmp_path) is None
    cut, changed = caplog.messages
    assert "1 of 4 training captions are cut at 4 tokens" in cut and "max_words=7" in cut
    assert "2 of 4" in changed and "'a t-shirt' becomes 'a t - shirt'" in changed and "smolvlm" in changed

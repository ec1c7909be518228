import gzip
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pycocoevalcap
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from mams_patches.data.manifest import read_manifest
from mams_patches.data.predictions import read_predictions
from mams_patches.errors import UserError
from mams_patches.scoring import compare, java, score, tallies
from mams_patches.scoring.corpus import python_tokenize

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="no Java")

QUICK = ("bleu4", "rouge_l", "cider")
REFERENCES = {
    "dog": ["a brown dog runs on the grass", "a dog is running in a park"],
    "cook": ["a woman slices an onion with a knife", "someone is cutting an onion"],
    "song": ["a man plays the guitar on stage", "a musician is playing guitar"],
}
PREDICTIONS = {"dog": "a dog runs on the grass", "cook": "a woman is cutting an onion", "song": "a man sings"}


def fake_java(tmp_path, monkeypatch, script):
    """Put a broken Java on the path, or none."""
    if script:
        (tmp_path / "java").write_text(f"#!{sys.executable}\nimport sys, time\n{script}\n")
        (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)


def test_equals_pycocoevalcap_and_prints_nothing(capfd):
    scores = score(PREDICTIONS, REFERENCES, QUICK, "none")
    assert capfd.readouterr().out == ""
    wrapped = {clip: [caption] for clip, caption in PREDICTIONS.items()}
    bleu, rouge, cider = (scorer.compute_score(REFERENCES, wrapped) for scorer in (Bleu(), Rouge(), Cider()))
    assert scores.values == pytest.approx(
        {"bleu4": 100 * bleu[0][3], "rouge_l": 100 * rouge[0], "cider": 100 * cider[0]}
    )
    assert scores.bleu == pytest.approx([100 * value for value in bleu[0]])
    assert scores.cider_by_id == pytest.approx(dict(zip(REFERENCES, 100 * cider[1], strict=True)))


def test_values_worked_out_by_hand():
    scores = score({"a": "one two three four"}, {"a": ["one two three four five"]}, QUICK, "python")
    assert scores.values["bleu4"] == pytest.approx(100 * math.exp(1 - 5 / 4))
    assert scores.values["rouge_l"] == pytest.approx(100 * 2.44 * 0.8 / (0.8 + 1.44))
    assert scores.values["cider"] == 0 and "meaningless for one video" in scores.notes[0]


@pytest.mark.parametrize("tokenizer", [pytest.param("ptb", marks=needs_java), "python", "none"])
def test_control_characters_do_not_shift_captions(tokenizer):
    breaks = "\r\n\x0b\x0c\x85\u2028\u2029\0\t\ud800"
    references = {clip: [text.replace(" ", breaks) for text in texts] for clip, texts in REFERENCES.items()}
    predictions = {clip: text.replace(" ", "\r", 1) for clip, text in PREDICTIONS.items()}
    scores = score(predictions, references, QUICK, tokenizer)
    assert scores.values == score(PREDICTIONS, REFERENCES, QUICK, "none").values
    assert scores.tokenizer == tokenizer


@pytest.mark.parametrize("tokenizer", [pytest.param("ptb", marks=needs_java), "python", "none"])
def test_empty_predictions_score_zero(tokenizer):
    references = {clip: [*texts, "...", ""] for clip, texts in REFERENCES.items()}
    scores = score(dict.fromkeys(REFERENCES, ""), references, QUICK, tokenizer)
    assert scores.values == dict.fromkeys(QUICK, 0)
    assert scores.notes == ["3 of the 3 predictions are empty or have no words, and score 0."]


@pytest.mark.parametrize(
    ("videos", "metric", "warns"), [(4, "cider", 1), (49, "cider", 1), (50, "cider", 0), (4, "bleu4", 0)]
)
def test_cider_on_few_videos_has_a_warning_that_is_not_logged(caplog, videos, metric, warns):
    references = {str(n): [f"a dog runs {n}"] for n in range(videos)}
    scores = score(dict.fromkeys(references, "a dog"), references, [metric], "python")
    assert [f"only {videos} videos" in warning for warning in scores.warnings] == [True] * warns
    assert scores.notes == caplog.messages == []


def test_none_keeps_case_and_punctuation():
    arguments = {"a": "A dog."}, {"a": ["a dog"]}, ["rouge_l"]
    assert score(*arguments, "none").values == {"rouge_l": 0}
    assert score(*arguments, "python").values == {"rouge_l": 100}


@needs_java
def test_python_tokenizer_agrees_with_ptb():
    captions = [
        "A man's dog doesn't run, it can't; they're \"gonna\" wait... He cannot!",
        "Mr. Lee pays $3.50 (or 1,000 yen) at 10:30 in the U.S. for a T-shirt and/or hat",
        "the girls' café — it’s “nice” -- 50% off & more",
        "a ||| b",
        "",
    ]
    assert python_tokenize(captions) == java.ptb_tokenize(captions)


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ({"dog": "a"}, REFERENCES, r"2 missing \(cook, song\)"),
        ({**PREDICTIONS, "cat": "a"}, REFERENCES, r"1 extra \(cat\)"),
        ({}, {}, "no clips"),
        ({"a": "x"}, {"a": ["?"]}, "no reference caption has a word in it for a"),
    ],
)
def test_mismatches_are_errors(predictions, references, message):
    with pytest.raises(UserError, match=message):
        score(predictions, references, QUICK, "python")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "Java was not found"),
        ("sys.exit('Could not reserve the heap')", "Could not reserve the heap"),
        ("sys.stderr.write('x' * 10**6); time.sleep(600)", " s."),
        ("print('nonsense')", ""),
    ],
)
def test_absent_broken_or_silent_java(tmp_path, monkeypatch, script, reason):
    fake_java(tmp_path, monkeypatch, script)
    if "sleep" in (script or ""):
        monkeypatch.setattr(java, "METEOR_PATIENCE_SECONDS", 0.5)
        monkeypatch.setattr(java, "TOKENIZER_PATIENCE_SECONDS", 0.5)
    scores = score(PREDICTIONS, REFERENCES)
    assert scores.values == {**score(PREDICTIONS, REFERENCES, QUICK, "none").values, "meteor": None}
    assert scores.tokenizer == "python"
    assert len(scores.notes) == 2 and all(reason in note for note in scores.notes) and "METEOR" in scores.notes[1]


def test_python_tokenizer_never_starts_java(tmp_path, monkeypatch):
    fake_java(tmp_path, monkeypatch, f"open({str(tmp_path / 'started')!r}, 'w')")
    score(PREDICTIONS, REFERENCES, QUICK, "python")
    assert not (tmp_path / "started").exists()


@needs_java
def test_meteor():
    """One test, because the jar takes seconds to start."""
    captions = [*PREDICTIONS.values(), "a cat sleeps", "", "red ||| green"]
    references = [*REFERENCES.values(), ["a cat sleeps"], ["a bird"], ["red ||| green"]]
    with java.Meteor() as scorer:
        tally = scorer.tally(captions, references)
        assert tally.value(np.eye(6)[4]) == 0
        assert tally.value(np.eye(6)[5]) == 100
        assert scorer.tally(["green"], [["red ||| green"]]).value() < 50  # 100, were the reference split in two
        # The total that we add up equals the one the jar adds up, for a resample too.
        counts = np.array([2, 0, 1, 3, 1, 1])
        rows = [scorer._statistics(captions[n], references[n]) for n in np.repeat(range(6), counts)]
        question = " ||| ".join(["EVAL", *(" ".join(map(str, row)) for row in rows)])
        assert tally.value(counts) == pytest.approx(100 * scorer._ask(question, lines=9, numbers=9)[-1])


@needs_java
def test_read_only_install_in_a_path_with_spaces(tmp_path):
    install = tmp_path / "my packages" / "pycocoevalcap"
    shutil.copytree(Path(pycocoevalcap.__path__[0]), install, ignore=shutil.ignore_patterns("spice", "__pycache__"))
    # The whole table takes ten seconds to load, and only finding it matters here.
    (install / "meteor" / "data" / "paraphrase-en.gz").write_bytes(gzip.compress(b"0.5\nhound\ndog\n"))
    folders = [install, *(path for path in install.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    before = [folder.stat().st_mtime_ns for folder in folders]  # root ignores the mode, but would change these
    code = (
        "from mams_patches.scoring import compare, java;"
        "same, other = {'a': 'A dog runs.', 'b': 'a cat'}, {'a': '', 'b': ''};"
        "s, _, d = compare(same, other, {'a': ['a dog runs'], 'b': ['a cat']}, ['meteor']);"
        "print(s.values['meteor'], d['meteor'].low, len(s.notes), java.jar('meteor', '').parent)"
    )
    environment = {**os.environ, "PYTHONPATH": str(install.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=600)
    after = [folder.stat().st_mtime_ns for folder in folders]
    for folder in folders:
        folder.chmod(0o755)
    assert done.stdout.strip() == f"100.0 100.0 1 {install}", done.stderr  # The note is of the empty ones.
    assert after == before


def test_resampled_bleu_is_the_bleu_of_the_resample():
    captions, references = list(PREDICTIONS.values()), list(REFERENCES.values())
    drawn = [0, 0, 2]
    expected, _ = Bleu().compute_score(
        {n: references[clip] for n, clip in enumerate(drawn)}, {n: [captions[clip]] for n, clip in enumerate(drawn)}
    )
    assert tallies.bleu(captions, references).value(np.array([2, 0, 1])) == pytest.approx(100 * expected[3])


def test_bootstrap_is_paired_and_as_wide_as_theory_says():
    references = {str(n): ["right"] for n in range(400)}
    ours = {str(n): "right" if n < 200 else "wrong" for n in range(400)}
    theirs = {str(n): "right" if n < 160 else "wrong" for n in range(400)}
    scores, other, differences = compare(ours, theirs, references, ["rouge_l"], "none")
    assert (scores.values["rouge_l"], other.values["rouge_l"]) == pytest.approx((50, 40))
    margin = 100 * 1.96 * math.sqrt(0.1 * 0.9 / 400)  # 2.9; unpaired, it would be 6.9
    found = differences["rouge_l"]
    assert (found.value, found.low, found.high) == pytest.approx((10, 10 - margin, 10 + margin), abs=0.4)
    assert compare(ours, theirs, references, ["rouge_l"], "none")[2] == differences


@pytest.mark.parametrize(
    ("name", "known"),
    [
        pytest.param("msvd-test", (51.10, 70.55, 77.67), marks=pytest.mark.slow),
        ("msvd-test-raw", (51.04, 70.01, 77.34)),
    ],
)
def test_known_values_without_java(real_data, name, known):
    references = {clip.id: clip.captions for clip in read_manifest(real_data / f"scores/{name}.jsonl")}
    predictions = read_predictions(real_data / "scores/scn-msvd-test.jsonl").captions
    values = score(predictions, references, QUICK, "python").values
    assert values == pytest.approx(dict(zip(QUICK, known, strict=True)), abs=0.1)


@pytest.mark.parametrize("caption", ["बिल्ली सो रही है", "நாய் ஓடுகிறது", "แมว กิน น้ำ", "كَلْبٌ يَجْرِي", "سگ می\u200cدود"])
def test_python_tokenizer_keeps_marks_in_their_words(caption):
    assert python_tokenize([f"{caption}!"]) == [caption]


@pytest.mark.parametrize(
    ("caption", "reference", "shared"),
    [("猫在睡觉。", "狗在睡觉", 3 / 4), ("ネコが寝る", "イヌが寝る", 3 / 5), ("แมวกินน้ำ", "แมวกินน้ำ!", 1)],
)
def test_unspaced_scripts_get_a_note_and_a_tokenizer(caption, reference, shared):
    arguments = {"a": caption}, {"a": [reference]}, ["rouge_l"]
    assert "--tokenizer characters" in score(*arguments, "python").notes[0]
    scores = score(*arguments, "characters")
    assert scores.values == pytest.approx({"rouge_l": 100 * shared}) and scores.notes == []


def test_segmented_text_gets_no_note():
    assert score({"a": "一只 长颈鹿 在 睡觉"}, {"a": ["แมว กิน น้ำ"]}, ["rouge_l"], "python").notes == []

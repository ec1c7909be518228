"""`mams check-baseline`, on micro models that are saved in the form of upstream's checkpoints."""

import json

import pytest
import torch

from mams_patches.backbone import load_backbone
from mams_patches.univl.backbone import SCRIPT
from mams_patches.upstream.patched_copy import checkout_for
from mams_patches.upstream.script import loaded_script
from mams_tools.reproduce.catalog import catalog
from support import runs
from support.backbones import checkout_or_skip, micro
from support.runs import evaluate

pytestmark = pytest.mark.usefixtures("without_java")


@pytest.mark.parametrize("name", ["swinbert-msrvtt", "mplug2-msvd", "univl-msrvtt"])
def test_a_checkpoint_gets_its_own_score_and_a_verdict(command, manifests, tmp_path, name):
    released = catalog().released[name]
    small = micro(released.backbone)
    run = runs.train_long(small, manifest := manifests(small.data), tmp_path / "run", "baseline", steps=40)
    expected = evaluate(run, metrics=["cider"], tokenizer=load_backbone(run.backbone).tokenizer)["cider"]
    assert expected > 0
    state = runs.weights_of(run)
    torch.save({"model": state} if run.backbone == "mplug2" else state, weights := tmp_path / "model.bin")

    settings = {key: value for key, value in run.settings.items() if key != "dataset"}
    settings |= {"frames": 32} if run.backbone == "swinbert" else {}  # Its mask says how many it really has.
    assignments = [
        f"--set={key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    ]
    arguments = ("check-baseline", name, "--weights", weights, "--data", manifest, *assignments)
    off_by = 100 * abs(expected / released.cider - 1)
    found, _ = command(*arguments, f"--tolerance={off_by + 0.1}", "--json", "--predictions", tmp_path / "captions")
    assert (found["cider"], found["within_tolerance"]) == (pytest.approx(expected), True)
    assert (tmp_path / "captions").read_text() == (run.folder / "predictions" / "test.jsonl").read_text()
    assert "but 3 were scored" in found["notes"][-1]
    assert "NOT within" in command(*arguments, f"--tolerance={off_by / 2}", status=1)[0]

    del state[next(key for key in state if key.endswith("query.weight"))]
    torch.save({"model": state} if run.backbone == "mplug2" else state, weights)
    assert "1 missing" in command(*arguments, status=2)[1]


@pytest.mark.parametrize("name", catalog().released)
def test_the_score_is_in_upstreams_readme(name):
    released = catalog().released[name]
    words = (checkout_or_skip(released.backbone) / "README.md").read_text().split()
    assert {f"{released.cider:g}", f"{released.cider / 100:g}"} & set(words)


def test_univls_references_are_upstreams_rejoined_word_pieces(tmp_path):
    caption = "Stir-fry the  Jalapeños, don't burn 1/2!"
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", *"-,'/!", *letters, *(f"##{each}" for each in letters)]))
    checkout_or_skip("univl")
    with loaded_script(checkout_for("univl", None), SCRIPT, [], main=False) as script:
        pieces = script.BertTokenizer(tmp_path / "vocab.txt").tokenize(caption)
    assert load_backbone("univl").reference_text(caption, "youcook2") == " ".join(pieces).replace(" ##", "")

"""From token ids to a caption, on the backbones whose tokenizer is upstream's."""

import pytest

from mams_patches.backbone import load_backbone
from mams_patches.models.text import read_tokenizer
from mams_patches.swinbert.adapter import Caption
from support.backbones import micro
from support.captions import recaptioned
from support.runs import untrained

WRITTEN = ("A man's T-shirt", "sóng vỗ vào cầu", "3.5 inch गिटार", "パンダ 고양이")
AS_UPSTREAM = {"swinbert": "a man's t - shirt", "univl": "a man ' s t - shirt", "mplug2": "a mans t shirt"}


@pytest.mark.parametrize("dataset", [None, "msrvtt"])
@pytest.mark.parametrize("name", AS_UPSTREAM)
def test_the_spelling_is_restored_except_on_a_benchmark(manifests, tmp_path, caplog, name, dataset):
    model, backbone = micro(name), load_backbone(name)
    data = recaptioned(manifests(model.data), tmp_path / "m.jsonl", WRITTEN)
    run, _, _, checkout = untrained(model, data, tmp_path / "run", "baseline", dataset=dataset)
    assert ("16 of 16 training captions will not come back" in caplog.text) == (dataset is not None)

    tokenizer = read_tokenizer(next(run.assets.rglob("vocab.txt")).parent)
    taught = backbone.upstream_text(backbone.settings(run)).taught
    reserved = [tokenizer.tokens.index(token) for token in ("[unused69]", "[UNK]", "[MASK]", "[CLS]")]
    ids = [[*reserved, *tokenizer.encode(taught(caption)), *reserved, tokenizer.end] for caption in WRITTEN]
    with backbone.open(run, checkout) as captioner:
        texts = tuple(captioner.text(Caption([each], [0.0]) if name == "swinbert" else each) for each in ids)
    if dataset:
        assert texts[0].startswith("[unused69]") and AS_UPSTREAM[name] in texts[0]
    else:
        assert texts == WRITTEN

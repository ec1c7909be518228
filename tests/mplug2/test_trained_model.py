"""The probe and the fast path, on a tiny model that has learned the generated clips."""

import dataclasses

import pytest
import torch

from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import read_manifest
from mams_patches.hooks import Hooks
from mams_patches.models.weights import load_exactly
from mams_patches.mplug2.adapter import MEMORY
from mams_patches.training.checkpoints import chosen_checkpoint


@pytest.fixture(scope="module")
def run(learnt_run):
    return learnt_run("mplug2")


@pytest.fixture(scope="module")
def opened(run, inputs):
    with load_backbone("mplug2").open(run, inputs.checkout) as captioner:
        load_exactly(captioner.model, chosen_checkpoint(run).weights)
        captioner.model.eval()
        yield captioner


@pytest.fixture
def captioner(opened):
    with torch.no_grad():
        yield opened


@pytest.fixture(scope="module")
def loaded(opened, manifests):
    return next(opened.load(read_manifest(manifests("videos"))[-7:]))


def with_captions(captioner, batch, caption):
    text = captioner.model.tokenizer([f"a video of {caption}[SEP]"] * len(batch), return_tensors="pt")
    padded = {name: torch.nn.functional.pad(ids, (0, 2)) for name, ids in text.items()}
    extras = {"cls": batch.extras["cls"], "caption": padded["input_ids"], "caption_mask": padded["attention_mask"]}
    return dataclasses.replace(batch, extras=extras)


def first_cross_attention(captioner, batch):
    """[B, words, video tokens], as upstream's own teacher-forced pass computes it."""
    attention = captioner.model.text_decoder.bert.encoder.layer[0].crossattention.self
    with Hooks() as hooks:
        weights = hooks.record(attention.dropout)
        captioner.adapter.large(batch)
    return weights[0].mean(1)[..., 1:]


def test_the_probe_is_the_prompts_rows_whatever_the_caption(captioner, loaded):
    batch = captioner.encode(loaded)
    red, blue = (with_captions(captioner, batch, caption) for caption in ("a red ball rolls", "blue water"))
    probed = captioner.adapter.probe(red).attention
    torch.testing.assert_close(probed.flatten(1), first_cross_attention(captioner, red)[:, :4].sum(1))
    assert torch.equal(probed, captioner.adapter.probe(blue).attention)
    assert torch.equal(probed, captioner.adapter.probe(batch).attention)


def test_the_literal_probe_sums_over_the_caption_where_there_is_one(captioner, loaded, monkeypatch):
    batch = captioner.encode(loaded)
    by_prompt, red = captioner.adapter.probe(batch).attention, with_captions(captioner, batch, "a red ball rolls")
    monkeypatch.setattr(captioner.adapter, "probe_with_caption", True)
    expected = first_cross_attention(captioner, red)[:, :-2].sum(1)
    torch.testing.assert_close(captioner.adapter.probe(red).attention.flatten(1), expected)
    assert torch.equal(captioner.adapter.probe(batch).attention, by_prompt)


def test_the_fast_encoder_agrees_with_upstreams(captioner, loaded, monkeypatch):
    fast = captioner.encode(loaded)
    monkeypatch.setattr(captioner, "fast", False)
    slow = captioner.encode(loaded)
    assert captioner.model.visual_encoder.visual.transformer.resblocks[0].lmhra1.up_proj.weight.abs().max() > 0.01
    torch.testing.assert_close(fast.tokens, slow.tokens, atol=1e-4, rtol=0)
    torch.testing.assert_close(fast.extras[MEMORY], slow.extras[MEMORY], atol=1e-4, rtol=0)


@pytest.mark.parametrize("module", ["small", "large"])
@pytest.mark.parametrize(
    ("beams", "min_length", "max_length", "fed"),
    [(1, 2, 14, True), (5, 2, 14, True), (3, 4, 14, True), (5, 0, 6, True), (5, 4, 14, False)],
)
def test_token_ids_equal_upstreams(captioner, loaded, monkeypatch, module, beams, min_length, max_length, fed):
    for name, value in {"beam_size": beams, "min_length": min_length, "max_length": max_length}.items():
        monkeypatch.setattr(captioner.model.beam_generator, name, value)
    monkeypatch.setattr(captioner, "switches", captioner.switches.model_copy(update={"fix_prompt": fed}))
    mams = captioner.model.mams
    monkeypatch.setattr(mams, "config", mams.config.updated(module=module))
    fast = [each.caption for each in mams.generate(captioner.encode(loaded))]
    monkeypatch.setattr(captioner, "fast", False)
    assert fast == [each.caption for each in mams.generate(captioner.encode(loaded))]
    assert len({len(ids) for ids in fast}) > 1


def test_token_ids_equal_upstreams_where_a_beam_that_ended_earlier_wins(captioner, loaded, monkeypatch):
    """An unsure model has many beams that end without being the best."""
    head = captioner.model.text_decoder.cls
    batch, earlier_wins = captioner.encode(loaded), 0
    for scale in (0.2, 0.35, 0.5):
        with Hooks() as hooks:
            hooks.wrap(head, "forward", lambda original, states, scale=scale: original(states) * scale)
            steps = hooks.record(head)
            for row in torch.arange(len(batch))[:, None]:
                steps.clear()
                (fast,) = captioner.adapter.generate(captioner.adapter.large, batch.take(row))
                earlier_wins += len(fast) - 4 < len(steps)
                with monkeypatch.context() as patch:
                    patch.setattr(captioner, "fast", False)
                    assert [fast] == captioner.adapter.generate(captioner.adapter.large, batch.take(row))
    assert earlier_wins


def test_routing_to_the_large_module_runs_the_universal_layers_once(captioner, loaded, monkeypatch):
    mams = captioner.model.mams
    monkeypatch.setattr(mams, "config", mams.config.updated(module="large"))
    with Hooks() as hooks:
        passes = hooks.record(captioner.model.text_encoder)
        mams.generate(captioner.encode(loaded))
    assert len(passes) == 1

"""The adapter and the fast path, on a trained model."""

import pytest
import torch

from mams_core import Batch
from mams_patches.hooks import Hooks
from mams_patches.models.weights import load_exactly
from mams_patches.swinbert.adapter import generator_inputs
from mams_patches.swinbert.backbone import BACKBONE
from mams_patches.swinbert.fast_encoder import encode_by_windows
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run import open_run


@pytest.fixture
def captioner(trained, checkout):
    run = open_run(trained)
    with BACKBONE.open(run, checkout) as opened:
        load_exactly(opened.model, chosen_checkpoint(run).weights)
        opened.model.eval()
        yield opened


def first_batch(captioner, clips, **options):
    return next(iter(captioner.load(clips[-7:], **options)))


def open_the_mask(captioner):
    """As trained here it is the identity. This one lets some pairs of tokens through, some partly, and some not."""
    logits = captioner.model.learn_vid_att.weight
    choice = torch.randint(3, logits.shape, generator=torch.Generator().manual_seed(0))
    logits.data = torch.tensor([-5.0, 9.0, 30.0])[choice]


def two_slots(batch):
    rows = torch.arange(len(batch))[:, None]
    slots = torch.tensor([[0, 2], [1, 3], [2, 3]]).repeat(3, 1)[: len(batch)]
    return Batch(batch.tokens[rows, slots], batch.valid[rows, slots], slots, batch.extras)


@pytest.mark.parametrize("module", ["large", "small"])
@pytest.mark.parametrize(
    ("beams", "length_penalty", "max_length"), [(1, 1, 12), (1, 1, 7), (3, 1, 12), (5, 0, 12), (4, 2, 12), (3, 1, 7)]
)
@torch.no_grad()
def test_fast_path_gives_upstreams_token_ids(captioner, clips, module, beams, length_penalty, max_length):
    open_the_mask(captioner)
    captioner.args.update(num_beams=beams, length_penalty=length_penalty, max_gen_length=max_length)
    loaded, found = first_batch(captioner, clips), {}
    for captioner.fast in (True, False):
        batch = captioner.encode(loaded)
        generator, videos = captioner.generators()[-1], batch
        if module == "small":
            generator, videos = captioner.generators()[0], two_slots(batch)
        found[captioner.fast] = captioner.adapter.generate(generator, videos)

    lengths = {caption.ids[0].index(captioner.end) for caption in found[False]}
    assert len(lengths) > 1 or length_penalty == 0  # Without a penalty, the shortest caption wins everywhere.
    assert [caption.ids for caption in found[True]] == [caption.ids for caption in found[False]]
    for fast, upstream in zip(found[True], found[False], strict=True):
        assert fast.log_probabilities == pytest.approx(upstream.log_probabilities, abs=1e-4)


@pytest.mark.parametrize("piece", [2**20, 700])  # Only the second cuts tensors of this size into pieces.
@pytest.mark.parametrize(("frames", "height", "width"), [(2, 32, 32), (8, 64, 64), (10, 40, 72), (6, 8, 100)])
@torch.no_grad()
def test_the_fast_encoder_agrees_with_upstreams_on_any_grid(captioner, monkeypatch, piece, frames, height, width):
    """Windows are padded, shifted, or larger than the grid."""
    monkeypatch.setattr("mams_patches.swinbert.fast_encoder._PIECE", piece)
    torch.manual_seed(0)
    swin, pixels = captioner.model.swin.backbone, torch.randn(2, 3, frames, height, width)
    for name, parameter in swin.named_parameters():
        if "bias" in name:  # As trained here they are too small to show a mistake.
            parameter.normal_()
    expected = swin(pixels)
    with Hooks() as hooks:
        encode_by_windows(hooks, swin)
        torch.testing.assert_close(swin(pixels), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_fast_path_calls_neither_upstreams_decoder_nor_its_attention(captioner, clips):
    loaded, calls, tokens = first_batch(captioner, clips), {}, {}
    for captioner.fast in (True, False):
        with Hooks() as hooks:
            softmaxes = hooks.record(captioner.model.swin.backbone.layers[0].blocks[1].attn.softmax)
            passes = hooks.record(captioner.adapter.large.bert)
            batch = captioner.encode(loaded)
            captioner.adapter.generate(captioner.adapter.large, batch)
        calls[captioner.fast], tokens[captioner.fast] = (bool(softmaxes), bool(passes)), batch.tokens
    assert calls == {True: (False, False), False: (True, True)}
    torch.testing.assert_close(tokens[True], tokens[False], atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_a_search_that_the_fast_path_lacks_goes_to_upstream(captioner, clips):
    captioner.args.update(num_beams=3, num_keep_best=2)
    batch = captioner.encode(first_batch(captioner, clips))
    assert [len(caption.ids) for caption in captioner.adapter.generate(captioner.adapter.large, batch)] == [2] * 7


@torch.no_grad()
def test_significance_is_upstreams_cls_row_whatever_the_caption_and_the_mask(captioner, clips):
    large, batch = captioner.adapter.large, captioner.encode(first_batch(captioner, clips))
    probe = captioner.adapter.probe(batch)

    open_the_mask(captioner)
    training = captioner.encode(first_batch(captioner, clips, with_captions=True))
    torch.testing.assert_close(captioner.adapter.probe(training).attention, probe.attention)
    with Hooks() as hooks:
        weights = hooks.record(large.bert.encoder.layer[0].attention.self.dropout)
        large(**generator_inputs(training))
    words = training.extras["input_ids"].shape[1]
    torch.testing.assert_close(probe.attention.flatten(1), weights[0][:, :, 0, words:].mean(1))


def test_the_small_module_gets_its_own_rows_and_columns_of_the_mask(captioner, clips):
    open_the_mask(captioner)
    small = two_slots(captioner.encode(first_batch(captioner, clips, with_captions=True)))
    logits = captioner.model.learn_vid_att.weight
    kept = torch.tensor([4, 5, 6, 7, 12, 13, 14, 15])  # The second video has slots 1 and 3, of four tokens each.
    expected = logits.view(16, 16).sigmoid()[kept][:, kept].detach().fill_diagonal_(1)
    torch.testing.assert_close(generator_inputs(small)["attention_mask"][1, -8:, -8:], expected)

    captioner.adapter.loss(captioner.generators()[0], small).sums[1].backward()
    reached = logits.grad.view(16, 16) != 0
    assert reached.any()
    assert reached.sum() == reached[kept][:, kept].sum()


def test_the_loop_gets_logits_in_batch_order_and_the_sparsity_loss_last(captioner, clips):
    model, loaded = captioner.model, first_batch(captioner, clips, with_captions=True)
    model.mams.configure_inference(inference_share=0.5)
    with Hooks() as hooks:
        losses = hooks.record(model.mams)
        _, logits, sparsity = model(**captioner._inputs(loaded))
    assert set(losses[0].chosen.tolist()) == {0, 1}
    labels = loaded[-1][loaded[-1] != -1]
    torch.testing.assert_close(torch.nn.functional.cross_entropy(logits, labels), losses[0].caption)
    torch.testing.assert_close(
        sparsity, (model.learn_vid_att.weight.view(16, 16).sigmoid() * (1 - torch.eye(16))).mean()
    )

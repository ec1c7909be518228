"""The adapter and the fast path, on a trained micro UniVL."""

import sys

import numpy as np
import pytest
import torch

from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import read_manifest
from mams_patches.hooks import Hooks
from mams_patches.models.weights import load_exactly
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.upstream.patched_copy import checkout_for
from support.backbones import micro
from support.runs import train


@pytest.fixture(scope="module")
def run(learnt_run):
    return learnt_run("univl")


@pytest.fixture
def captioner(run):
    with load_backbone("univl").open(run, checkout_for("univl", None)) as opened:
        load_exactly(opened.model.eval(), chosen_checkpoint(run).weights)
        yield opened


@pytest.fixture
def loaded(captioner, manifests):
    return next(iter(captioner.load(read_manifest(manifests("features")), with_captions=True)))


@pytest.mark.parametrize("beams", [1, 5])
@torch.no_grad()
def test_the_fast_path_gives_upstreams_token_ids(captioner, loaded, beams):
    captioner.rules.beams, results = beams, []
    for captioner.fast in (False, True):
        batch = captioner.encode(loaded)
        results.append([captioner.adapter.generate(generator, batch) for generator in captioner.generators()])
    assert results[0] == results[1]
    assert all(len({len(ids) for ids in captions}) > 1 for captions in results[0])


def test_the_probe_is_upstreams_attention_from_cls(captioner, loaded):
    captioner.fast = False
    batch = captioner.encode(loaded)
    with Hooks() as hooks:
        weights = hooks.record(captioner.model.cross.encoder.layer[0].attention.self.dropout)
        captioner.adapter.generate(captioner.adapter.large, batch.take(torch.tensor([0])))
    probe = captioner.adapter.probe(batch)
    assert not batch.valid[0].all()
    torch.testing.assert_close(probe.attention[0, :, 0], weights[0][0].mean(0)[0, -8:])


def test_a_mixed_batch_gives_the_mean_of_its_videos_losses(captioner, loaded):
    """In eval mode, so that each video is routed alike alone and in company. Every video has `max_words` labels."""
    captions = dict(zip(("caption", "caption_mask", "labels"), loaded[-3:], strict=True))
    batch = captioner._encode(*captioner._inputs(loaded), **captions).take(torch.arange(0, 32, 2))
    together = captioner.model.mams(batch)
    alone = [captioner.model.mams(batch.take(torch.tensor([row]))).total for row in range(len(batch))]
    assert together.trained.any(0).all()
    torch.testing.assert_close(together.total, torch.stack(alone).mean())


def test_the_small_decoder_stays_tied_to_bert(captioner):
    words, small = captioner.model.bert.embeddings.word_embeddings.weight, captioner.model.mams.small[0]
    assert small.decoder.embeddings.word_embeddings.weight is words
    assert small.decoder.classifier.cls.predictions.decoder.weight is words
    assert not set(small.cross.parameters()) & set(captioner.model.cross.parameters())


def test_no_val_or_test_clip_reaches_upstreams_training_loader(manifests, tmp_path):
    clips, loaders = read_manifest(manifests("features")), []
    with Hooks() as hooks:
        hooks.wrap(RunTrainer, "watch", lambda watch, self, loader: (loaders.append(loader), watch(self, loader))[1])
        train(micro("univl"), manifests("features"), tmp_path / "run", steps=1, frames=12, checkpoint="best")
    first_values = {float(np.load(clip.features)[0, 0]): clip for clip in clips}
    with Hooks() as hooks:
        hooks.set(np, "float", float)
        seen = {first_values[sample[3][0, 0, 0]] for sample in map(loaders[0].dataset.__getitem__, range(32))}
    assert len(loaders[0].dataset) == 32
    assert sorted(clip.id for clip in seen) == sorted(clip.id for clip in clips if clip.split == "train")


def test_the_hooks_leave_no_trace(run):
    def state():
        patched = (
            torch.distributed.init_process_group,
            torch.cuda.set_device,
            torch.nn.parallel.DistributedDataParallel.__init__,
        )
        return (
            patched,
            "float" in vars(np),
            list(sys.path),
            {"nlgeval", "modules", "util", "boto3"} & sys.modules.keys(),
        )

    before = state()
    with load_backbone("univl").open(run, checkout_for("univl", None)):
        assert state() != before
    assert state() == before
    assert not before[1]

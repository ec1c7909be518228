"""`mams-glance` on every backbone: a video is routed first, and only its chosen frames reach the encoder."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from mams.trained import RunModel
from mams_patches.data.manifest import read_manifest
from mams_patches.models.precision import computing_in
from mams_tools.bench.meters import flop_counter
from support.runs import train, weights_of

FRAMES = 8


@pytest.fixture(scope="module")
def run(micro, manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("glance") / "run"
    return train(micro, manifest, out, "mams-glance", steps=4, frames=FRAMES, glance_selection="even")


@pytest.fixture(scope="module")
def clips(manifest):
    return read_manifest(manifest)[:4]


@pytest.fixture(scope="module")
def opened(run):
    with RunModel(run).open() as captioner:
        captioner.model.eval().requires_grad_(False)
        yield captioner


@pytest.fixture
def captioner(opened):
    config = opened.mams.config
    with torch.no_grad():
        yield opened
    opened.mams.config, opened.fast = config, True


def dispatched(captioner, loaded, module):
    captioner.mams.configure_inference(module=module)
    with flop_counter() as counter:
        routes, ((_, _, part),) = captioner.mams.dispatch(captioner.encode(loaded))
    return routes, part, counter.get_total_flops()


def test_the_modules_share_their_weights(run):
    assert [name for name in weights_of(run) if name.startswith("mams.small.")] == []


@pytest.mark.parametrize("fast", [True, False])
def test_the_small_modules_tokens_depend_on_its_frames_alone(captioner, clips, fast):
    captioner.fast, loaded = fast, next(iter(captioner.load(clips[:1])))
    (route,), small, small_flops = dispatched(captioner, loaded, "small")
    _, large, large_flops = dispatched(captioner, loaded, "large")
    assert 2 * small.tokens.shape[1] == large.tokens.shape[1]
    assert 0 < small_flops < large_flops

    video = max((each for each in tree_leaves(loaded) if torch.is_tensor(each)), key=torch.numel)
    frames = video.movedim(video.shape.index(FRAMES), 0)
    frames[[index for index in range(FRAMES) if index not in route.frames]] = 1
    assert torch.equal(dispatched(captioner, loaded, "small")[1].tokens, small.tokens)
    assert not torch.equal(dispatched(captioner, loaded, "large")[1].tokens, large.tokens)


def test_a_mixed_batch_is_captioned_as_its_videos_are_alone_by_either_decoder(captioner, clips):
    coverages = sorted(row["score"] for row in captioner.predict(clips))
    captioner.mams.configure_inference(coverage=(coverages[1] + coverages[2]) / 2)

    def results(batches):
        return [(row["module"], row["frames"], row["caption"]) for each in batches for row in captioner.predict(each)]

    together = results([clips])
    assert sorted(module for module, _, _ in together) == ["large", "large", "small", "small"]
    assert results([clip] for clip in clips) == together
    captioner.fast = False
    assert results([clips]) == together


def test_the_control_draws_as_many_frames_at_random(captioner, clips):
    captioner.mams.config = captioner.mams.config.updated(random_frames=True, module="small")
    drawn = [tuple(row["frames"]) for row in captioner.predict(clips[:1] * 6)]
    assert len(set(drawn)) > 1
    assert len({len(frames) for frames in drawn}) == 1


def test_int8_comes_close_to_fp32(micro, captioner, clips):
    if micro.name == "git":
        pytest.skip("it has no int8")
    loaded = next(iter(captioner.load(clips)))
    exact = dispatched(captioner, loaded, "large")[1].tokens
    with computing_in("int8", exact.device):
        rough = dispatched(captioner, loaded, "large")[1].tokens
    assert 0 < (rough - exact).norm() / exact.norm() < 0.05

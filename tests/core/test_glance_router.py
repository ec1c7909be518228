"""The router that learns from a glance."""

import pytest
import torch

from mams_core import Adapter, Batch, CaptionLoss, ConfigError, Glance, Mams, MamsConfig


class KnowsWhatItSaw(Adapter):
    """A slot's token is its share of what the caption needs. The loss is the share that was not read."""

    large, slots, width, glance_width = torch.nn.Linear(1, 1), 8, 1, 6

    def loss(self, generator, batch):
        missed = 1 - batch.tokens.sum((1, 2, 3))
        return CaptionLoss(missed, torch.ones_like(missed), batch.tokens, batch.tokens)

    def generate(self, generator, batch):
        return batch.tokens.sum((1, 2, 3)).tolist()


def videos(count):
    """Even rows are a still shot with one marked frame that tells all. In odd rows every frame differs, and counts."""
    marked = torch.nn.functional.one_hot(torch.randint(8, (count,)), 8).float()[..., None]
    still = torch.nn.functional.pad(torch.randn(count, 1, 5).sign().expand(-1, 8, -1), (1, 0))
    still = still + 2 * marked * torch.eye(6)[0]
    is_busy = (torch.arange(count) % 2 == 1)[:, None, None]
    embeddings = torch.where(is_busy, torch.randn(count, 8, 6), still)
    tokens = torch.where(is_busy, 1 / 8, marked)[..., None]
    valid = torch.ones(count, 8, dtype=torch.bool)
    return Glance(embeddings, valid, lambda rows, slots: Batch.of(tokens[rows[:, None], slots]))


def test_it_learns_which_frames_matter_and_which_videos_need_more():
    torch.manual_seed(0)
    settings = {"small_frames": 2, "share_weights": True, "within_weight": 0, "cross_weight": 0}
    mams = Mams(KnowsWhatItSaw(), MamsConfig.for_method("mams-learned", learn_from="glance", **settings))
    held_out = videos(40)
    mams.configure_inference(module="small")
    assert sum(each.caption for each in mams.generate(held_out)[::2]) == 0  # The marked frame is the least typical.

    mams.configure_inference(module="auto")
    optimizer = torch.optim.Adam(mams.parameters(), 0.03)
    for _ in range(150):
        optimizer.zero_grad()
        mams(videos(32)).total.backward()
        optimizer.step()
    results = mams.generate(held_out)
    assert [each.route.module for each in results] == ["small", "large"] * 20
    assert [each.caption for each in results] == [1] * 40


def test_only_the_learned_router_takes_learn_from():
    with pytest.raises(ConfigError, match="needs the method mams-learned"):
        MamsConfig(learn_from="glance")

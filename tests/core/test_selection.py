import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mams_core import Batch
from mams_core.routing import choose_module, thresholds_for_share
from mams_core.selection import gumbel_noise, select_gumbel, select_spread, select_top


def sample(scores, valid, size, seed=0, **options):
    return select_gumbel(scores, valid, size, gumbel_noise(scores, torch.Generator().manual_seed(seed)), **options)


@pytest.mark.parametrize("select", [select_top, select_spread, sample])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    slots=st.integers(2, 40), fraction=st.floats(0, 1), sharpness=st.sampled_from([0, 1, 200]), seed=st.integers(0, 99)
)
def test_exactly_the_right_number_of_distinct_valid_slots_in_time_order(select, slots, fraction, sharpness, seed):
    torch.manual_seed(seed)
    size = 1 + int(fraction * (slots - 2))
    valid = torch.rand(6, slots) < torch.tensor([0, 0.1, 0.3, 0.6, 0.9, 1])[:, None]
    scores = (torch.randn(6, slots) * sharpness).masked_fill(~valid, -1e9).softmax(-1) * valid
    whole = Batch.of(torch.randn(6, slots, 2, 3), valid)
    part = select(scores, valid, size).apply(whole, torch.arange(6))
    assert part.tokens.shape == (6, size, 2, 3)
    for video in range(6):
        kept = part.slots[video, part.valid[video]].tolist()
        assert len(kept) == math.ceil(int(valid[video].sum()) * size / slots)
        assert kept == sorted(set(kept))
        assert valid[video, kept].all()
        assert torch.equal(part.tokens[video, : len(kept)], whole.tokens[video, kept])


@pytest.mark.parametrize("take_log", [True, False])
def test_frequencies_match_sampling_without_replacement(take_log):
    scores, draws = torch.tensor([0.5, 0.25, 0.15, 0.07, 0.03]), 100_000
    kept = sample(scores.expand(draws, 5), torch.ones(draws, 5, dtype=torch.bool), 2, take_log=take_log).kept
    p = (scores if take_log else scores.softmax(0)).tolist()
    for i, j in itertools.combinations(range(5), 2):
        expected = p[i] * p[j] / (1 - p[i]) + p[j] * p[i] / (1 - p[j])
        seen = (kept[:, i] & kept[:, j]).float().mean().item()
        assert seen == pytest.approx(expected, abs=4 * math.sqrt(expected * (1 - expected) / draws))


def test_spread_follows_the_cumulative_score_and_refills_by_rank():
    valid = torch.ones(2, 8, dtype=torch.bool)
    scores = torch.tensor([[0.16, 0.15, 0.14, 0.13, 0.12, 0.11, 0.10, 0.09], [0, 0.01, 0, 0.9, 0, 0.06, 0.03, 0]])
    assert [row.nonzero().flatten().tolist() for row in select_spread(scores, valid, 3).kept] == [[1, 3, 6], [3, 5, 6]]
    assert select_top(scores, valid, 3).kept[0].nonzero().flatten().tolist() == [0, 1, 2]


@pytest.mark.parametrize(("share", "counts"), [(0, [0, 0, 100]), (0.3, [15, 15, 70]), (1, [50, 50, 0])])
def test_thresholds_send_the_share_in_equal_parts(share, counts):
    margins = torch.randn(100, 2, generator=torch.Generator().manual_seed(0)) - 3
    assert choose_module(margins, thresholds_for_share(margins, share)).bincount(minlength=3).tolist() == counts


def test_equal_margins_all_go_large():
    margins = torch.full((10, 1), 0.1)
    assert choose_module(margins, thresholds_for_share(margins, 0.5)).tolist() == [1] * 10

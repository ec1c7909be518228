"""Choosing slots and a module from a glance."""

from dataclasses import replace

import pytest
import torch

from mams_core import ConfigError, Glance, MamsConfig
from mams_core.glance import SELECTORS, cover, coverage, likeness, select_cover, select_spans, threshold_for_budget
from support.toy import WORDS, Captioner, with_mams


def scenes(*videos):
    """The likeness of videos written as a letter a slot, and their valid slots. A dot is padding."""
    codes = torch.tensor([[ord(letter) for letter in video] for video in videos])
    return likeness(torch.nn.functional.one_hot(codes)), codes != ord(".")


def places(kept):
    return [row.nonzero().flatten().tolist() for row in kept]


def test_cover_finds_a_brief_event_that_spans_and_even_spacing_miss():
    alike, valid = scenes("aaaaaaab")
    found = {name: select(alike, valid, 2) for name, select in SELECTORS.items()}
    assert {name: places(kept) for name, kept in found.items()} == {
        "cover": [[0, 7]],
        "spans": [[0, 4]],
        "even": [[2, 6]],
    }
    assert [coverage(cover(alike, kept, valid), valid).item() for kept in found.values()] == [1, 7 / 8, 7 / 8]


def test_spans_take_the_typical_slot_and_of_two_the_one_that_adds_more():
    assert places(select_spans(*scenes("abbbcddd"), 2)) == [[1, 5]]
    assert places(select_spans(*scenes("abaa"), 2)) == [[1, 2]]


def test_cover_takes_the_longest_scenes_first():
    assert places(select_cover(*scenes("abbcccde"), 2)) == [[1, 3]]


@pytest.mark.parametrize("name", SELECTORS)
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_a_selector_keeps_as_many_valid_slots_as_it_can_whatever_the_padding_holds(name, size):
    torch.manual_seed(size)
    valid, embeddings = torch.arange(8) < torch.arange(9)[:, None], torch.randn(9, 8, 5)
    kept = SELECTORS[name](likeness(embeddings), valid, size)
    assert kept.sum(-1).tolist() == [min(count, size) for count in range(9)]
    assert not (kept & ~valid).any()
    assert torch.equal(SELECTORS[name](likeness(embeddings * valid[..., None]), valid, size), kept)


@pytest.mark.parametrize(("budget", "low", "high"), [(1, -3, 0.2), (1.5, 0.2, 0.5), (2, 0.5, 0.6), (9, 0.95, 1.1)])
def test_the_threshold_is_the_highest_that_keeps_a_budget(budget, low, high):
    assert low < threshold_for_budget(torch.tensor([[0.5, 0.95], [0.2, 0.6]]), (1, 2, 8), budget) < high


def test_a_glance_gives_what_encoding_everything_would_and_encodes_only_what_is_read():
    torch.manual_seed(0)
    model = with_mams(Captioner(6), MamsConfig.for_method("mams-glance", small_frames=(1, 3), coverage=0.99))
    video = torch.randn(6, 2, 8)[torch.tensor([[0] * 6, [0, 1, 2, 3, 4, 5], [0, 0, 4, 4, 5, 5]])]
    valid, caption = torch.ones(3, 6, dtype=torch.bool), torch.randint(2, WORDS, (3, 5))
    whole, encoded = model.encode(video, valid, caption=caption), []

    def encode(rows, slots):
        encoded.append((rows.tolist(), slots.tolist()))
        return model.encode(video[rows[:, None], slots], None, caption=caption[rows])

    glance = Glance(whole.tokens.mean(2), valid, encode)
    results = model.mams.generate(glance)
    assert [each.route.module for each in results] == ["small-1", "large", "small-3"]
    assert encoded == [([row], [results[row].route.frames]) for row in (0, 2, 1)]
    assert results == model.mams.generate(whole)
    gradients = [torch.autograd.grad(model.mams(each).total, model.encoder.weight)[0] for each in (glance, whole)]
    torch.testing.assert_close(*gradients)

    model.mams.config = replace(model.mams.config, router="significance", coverage=MamsConfig.coverage)
    with pytest.raises(ConfigError, match="not a Glance"):
        model.mams(glance)

"""The fast path's shared parts: cached attention, and the bookkeeping of a beam search."""

from mams_patches.models.cached_search.cache import KeyValueCache, self_attention, split_heads
from mams_patches.models.cached_search.search import Beams, Rules, StepDecoder, beam_search

__all__ = ["Beams", "KeyValueCache", "Rules", "StepDecoder", "beam_search", "self_attention", "split_heads"]

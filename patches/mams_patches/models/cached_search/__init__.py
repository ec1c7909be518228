"""The fast path's shared parts: cached attention, quicker layers, and the bookkeeping of a beam search."""

from mams_patches.models.cached_search.cache import KeyValueCache, self_attention, split_heads
from mams_patches.models.cached_search.layers import encoder_linear, use_quick_layers
from mams_patches.models.cached_search.search import Beams, Rules, StepDecoder, beam_search

__all__ = [
    "Beams",
    "KeyValueCache",
    "Rules",
    "StepDecoder",
    "beam_search",
    "encoder_linear",
    "self_attention",
    "split_heads",
    "use_quick_layers",
]

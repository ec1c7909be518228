"""Warnings, before training, of captions that a model could not write back even if it knew them by heart."""

import logging
from collections.abc import Callable, Sequence

from mams_patches.data.fields import quoted

log = logging.getLogger(__name__)


def warn_of_changed(captions: Sequence[str], round_trip: Callable[[str], str], cure: str) -> None:
    back = {caption: round_trip(caption) for caption in dict.fromkeys(captions)}
    if changed := [caption for caption in captions if back[caption] != caption]:
        # Short, so that the change is not cut off; and more than a lost capital, if there is such a one.
        example = min(changed, key=lambda caption: (back[caption].lower() == caption.lower(), len(caption)))
        log.warning(
            f"warning: {len(changed):,} of {len(captions):,} training captions will not come back as written: "
            f"{quoted(example)} becomes {quoted(back[example])}. {cure}"
        )


def warn_of_cut(lengths: Sequence[int], room: int, max_words: int) -> None:
    """`max_words` leaves `room` tokens for a caption."""
    if cut := sum(length > room for length in lengths):
        log.warning(
            f"warning: {cut:,} of {len(lengths):,} training captions are cut at {room} tokens; "
            f"the longest needs max_words={max(lengths) + max_words - room}"
        )

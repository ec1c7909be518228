"""The values of a row in a user's file: ids, splits, captions and times. `where` names the row in messages."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from mams_patches.errors import UserError

# Sizes beyond which an input is refused. Each lies far above any data set we know; docs/data.md lists them.
MIB = 2**20
MAX_TEXT_BYTES = 1024 * MIB  # an annotation file, or all that is unpacked from one archive
MAX_ARCHIVE_MEMBERS = 10_000
MAX_LINE_CHARACTERS = 4 * MIB  # formats with a record a line; a JSON document may be one line of any length
MAX_CAPTION_CHARACTERS = 10_000  # ROUGE-L and METEOR take time quadratic in it
MAX_JSON_DEPTH = 64
MAX_FRAMES = 1024  # that a new run samples from each video
MAX_FRAME_PIXELS = 8192 * 8192

SPLITS = ("train", "val", "test")
COMMON_VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts"}
    | {".webm", ".wmv"}
)
VIDEO_SUFFIXES = COMMON_VIDEO_SUFFIXES.union(
    {".3g2", ".asf", ".divx", ".dv", ".f4v", ".m2t", ".m2v", ".mxf", ".nut", ".ogm", ".qt", ".rm", ".rmvb"},
    {".vob", ".y4m"},
)
ANIMATION_SUFFIXES = frozenset({".apng", ".avif", ".avifs", ".png", ".webp"})  # most such files are still pictures
_EXTENSIONS = VIDEO_SUFFIXES | ANIMATION_SUFFIXES | {".npy"}
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u200b\ufeff\ud800-\udfff]")
_COLOUR_CODES = re.compile(r"\x1b\[[\d;]*m")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")


def collapse_whitespace(text: str) -> str:
    """One line with single spaces. A stray carriage return would shift the scorer's later captions."""
    if not text.isprintable():
        text = _CONTROLS.sub(" ", _COLOUR_CODES.sub("", text))
    # macOS may store an accent apart from its letter, which would make it another word.
    return " ".join(unicodedata.normalize("NFC", text).split())


def some_of(names: Collection[Any], shown: int = 5) -> str:
    """The first few names, for a one-line message."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(str(name) for name in islice(names, shown)) + more


def quoted(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


@lru_cache(maxsize=1024)
def plain_key(name: str) -> str:
    """`Video ID`, `video_id` and `videoId` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def parse_object(value: Any, where: str) -> dict[str, Any]:
    """A JSON object, with plain keys and without its nulls."""
    if not isinstance(value, dict):
        raise UserError(f'{where}: expected an object such as {{"id": ...}}, found {quoted(value)}. Mend that row.')
    return {plain_key(key): item for key, item in value.items() if item is not None}


def first_of(row: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((row[key] for key in keys if key in row), None)


def parse_id(value: Any, where: str) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and value.strip() and not _CONTROLS.search(value.strip()):
        return value.strip()
    if value is None or (isinstance(value, str) and not value.strip()):
        raise UserError(f"{where}: the id is missing. Give every row one.")
    raise UserError(f"{where}: {quoted(value)} is not an id. Use one line of text or a whole number.")


def without_extension(name: str) -> str:
    """Drop a video or .npy extension only: the dot in `clip.01` is part of the id."""
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and dot + suffix.lower() in _EXTENSIONS else name


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(plain_key(name))


def parse_split(value: Any, where: str) -> str | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if isinstance(value, str) and (split := split_named(value)):
        return split
    raise UserError(f"{where}: {quoted(value)} is not a split. Use train, val or test.")


def parse_caption(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{where}: the caption must be text, not {quoted(value)}. Mend that row.")
    if len(value) > MAX_CAPTION_CHARACTERS:
        raise UserError(
            f"{where}: a caption is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters. "
            "Shorten it, or look for an unclosed quote."
        )
    return collapse_whitespace(value)


def parse_captions(value: Any, where: str) -> tuple[str, ...]:
    """One caption or a list of them, without the empty ones."""
    items = [] if value is None else value if isinstance(value, list) else [value]
    return tuple(caption for item in items if (caption := parse_caption(item, where)))


def parse_seconds(value: Any, where: str) -> float | None:
    """`12.5`, `12,5` or `0:00:12.5`."""
    if value is None or not (text := str(value).strip()):
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise UserError(
            f"{where}: the time {text} could be {text.replace(',', '.')} or {text.replace(',', '')} seconds. "
            "Write it one of those ways."
        )
    try:
        if clock := _CLOCK.fullmatch(text):
            seconds = int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
        else:
            seconds = float(text.replace(",", "."))
    except (ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UserError(f"{where}: {quoted(value)} is not a time. Give seconds from 0 up, or h:mm:ss.")
    return seconds


def parse_segment(start: Any, end: Any, where: str) -> tuple[float | None, float | None]:
    first, last = parse_seconds(start, where), parse_seconds(end, where)
    if last is not None and last <= (first or 0):
        raise UserError(f"{where}: the segment ends at {last:g} s, not after its start at {first or 0:g} s. Mend it.")
    return first, last

"""What columns and keys are called. All are plain keys, in order of preference."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from mams_patches.data.fields import plain_key, some_of, split_named
from mams_patches.errors import UserError

FILE = ("video", "videopath", "videofile", "videoname", "filename", "file", "filepath", "path")
VIDEO = (*FILE, "videoid", "imageid", "videos", "videofilename", "clippath", "mediapath", "vid", "vidname")
ID = ("id", "clipid", "clip", "name")
ORIGIN = ("youtubeid", "ytid", "videourl", "url")  # names the video where nothing else does
CHAT = ("conversations", "conversation", "messages")
# Each may be plural or numbered: `captions`, or `caption1` and `caption2`.
CAPTION = (
    *("caption", "sentence", "description", "text"),
    *("goldencaption", "gtcaption", "encap", "cap", "videocaption", "captionen", "encaption", "desc"),
    *("densecaption", "detailedcaption", "longcaption", "shortcaption", "narration", "conversation", "message"),
    *("response", "completion", "prompt", "query", "summary", "reference", "chcap"),
)
# A caption only beside the second name: WebVid's title, and the answer to a request.
REQUEST, ANSWER = ("prompt", "query", "instruction"), ("answer", "output", "target")
CAPTION_BESIDE = (("name", "videoid"), *itertools.product(ANSWER, REQUEST))
INNER_CAPTION = ("raw", "content", "value")  # in a list of objects under a caption's name
SPLIT = ("split", "subset", "set")
MAYBE_SPLIT = ("partition", "datasplit", "splitname", "phase")  # where the value names a split
START = ("start", "starttime", "starts", "startsec", "startseconds")
END = ("end", "endtime", "ends", "endsec", "endseconds")
MAYBE_START = ("starttimestamp", "timestart", "begin", "begintime")  # where the value is a time
MAYBE_END = ("endtimestamp", "timeend", "stop", "stoptime", "stoptimestamp")
SPAN = ("timestamps", "timestamp", "segments", "segment", "spans", "span", "timerange", "relevantwindows", "ts")
# Beside a file's name, these show that the file was cut from a longer video, to which a SPAN refers.
CUT_FROM = (*ORIGIN, "keyframe", "zipfolder", "framestamp")
ROW_LISTS = (
    *("annotations", "data", "clips", "videos", "rows", "items", "records", "samples", "examples", "entries"),
    *("sentences", "captions", "images", "database"),
)
LIKE_TIMES = re.compile(
    r"(clip|segment|seg|video|time|timestamp|frame|t)?(start|begin|end|stop)\w*|\w*stamps?|\w*windows?|framerange"
    r"|(time(range|code|span)?|segment|span|interval|moment)s?|onset|offset|from|to|ts|st|ed|cut"
)
LIKE_SPLITS = re.compile(r"\w*(split|partition|subset)\w*|k?fold|is(train|val|valid|test)|traintest")

_CAPTION_PATTERNS = tuple(re.compile(pattern) for pattern in (*(rf"{name}s?\d*" for name in CAPTION), r"\d\d?"))

Keys = tuple[str, ...]


@dataclass(slots=True)
class Row:
    where: str
    cells: dict[str, Any]
    columns: Keys = ()  # a table's, so that an empty cell is not filled from a neighbour
    split: str | None = None  # of the key that it stands under

    @property
    def keys(self) -> Keys:
        return self.columns or tuple(self.cells)


@dataclass(frozen=True)
class Names:
    """Finds the video and the captions among a row's keys. The fields are the user's own choices."""

    video: str | None = None
    captions: Keys = ()

    def caption_keys(self, keys: Iterable[str]) -> Keys:
        """`caption`, or `caption1`, `caption2` and so on. A `description` beside them is something else."""
        chosen = [plain_key(name) for name in self.captions]
        return tuple(key for key in keys if key in chosen) if chosen else _caption_keys(tuple(keys))

    def video_key(self, keys: Keys) -> str | None:
        options = (plain_key(self.video),) if self.video else VIDEO + ID + ORIGIN
        return next((key for key in options if key in keys and key not in self.caption_keys(keys)), None)

    def refusal(self, row: Row) -> UserError:
        if self.caption_keys(row.keys):
            wanted, flag = self.video or "video", "--video-column"
        else:
            wanted, flag = "` or `".join(self.captions) or "caption", "--caption-column"
        return UserError(
            f"{row.where}: no `{wanted}` among {some_of(row.keys, 12) or 'its keys'}. "
            f"Give every row one, or name the right key with {flag}."
        )


@dataclass
class Notes:
    """Each is kept once, with the first place that gave cause for it."""

    places: dict[str, str] = field(default_factory=dict)

    def add(self, where: str, note: str) -> None:
        self.places.setdefault(note, where)

    def lines(self) -> list[str]:
        return [f"{where}: {note}" for note, where in self.places.items()]


@lru_cache(maxsize=256)
def _caption_keys(keys: Keys) -> Keys:
    found = next((found for pattern in _CAPTION_PATTERNS if (found := tuple(filter(pattern.fullmatch, keys)))), ())
    beside = [name for name, other in CAPTION_BESIDE if {name, other} <= set(keys) and found in ((), (other,))]
    return tuple(beside[:1]) or found


@lru_cache(maxsize=256)
def keys_like(pattern: re.Pattern[str], keys: Keys) -> Keys:
    return tuple(filter(pattern.fullmatch, keys))


LIKE_CAPTIONS = re.compile(rf"\w*captions?\d*|captions?[a-z]{{2}}|({'|'.join((*CAPTION, 'answer'))})s?\d*")


def named_split(name: object) -> str | None:
    """Also ActivityNet's `val_1` and `val_2`."""
    return split_named(name.rstrip("0123456789 ")) if isinstance(name, str) else None

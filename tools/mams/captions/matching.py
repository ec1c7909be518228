"""A caption belongs to a video's content. This sets the files right after videos were changed or renamed."""

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mams.captions.file import NOTHING, CaptionFile, Change
from mams.captions.formats import Row, digest_of
from mams.captions.journal import Entry, fingerprint_of, real_name
from mams_patches.data.fields import some_of

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Place:
    """A video's place in a caption file."""

    file: CaptionFile
    name: str
    """The video's path, as the file and its journal spell it."""
    video: Path
    relative: str | None = None
    """The path from the file, where `name` is absolute. It finds the rows in a copy of the folder."""

    @property
    def key(self) -> str:
        return self.file.key(self.name)

    @property
    def entry(self) -> Entry:
        return self.file.entries.get(self.key, NOTHING)

    @property
    def rows(self) -> list[Row]:
        return self.file.rows.get(self.key, [])

    @property
    def corrections(self) -> list[Row]:
        return self.file.corrections(self.key)

    @functools.cached_property
    def fingerprint(self) -> str | None:
        return fingerprint_of(self.video)

    @property
    def retired(self) -> list[str]:
        """What we wrote for the content that had this name before. An old copy of the file can bring it back."""
        entry = self.entry
        return entry.retired if entry.is_of(self.fingerprint) or not entry.written else entry.written

    def own(self, entry: Entry, rows: Iterable[Row] = ()) -> Entry:
        """`entry` as that of this video's content, beside which the `rows` have been seen."""
        named = replace(entry, video=self.name, relative=self.relative, fingerprint=self.fingerprint or "")
        corrected = [row.digest for row in entry.corrections(rows)]
        return replace(named, corrected=corrected, retired=self.retired, doubted=None)


def match(places: Sequence[Place], neighbours: Callable[[], Iterable[CaptionFile]]) -> list[Place]:
    """Move captions after their videos, and remove ours from changed ones. `neighbours` may hold such captions too.

    Returns the videos that keep a caption of the user's, though it may be of other content.
    """
    unsure = []
    for place in (place for place in places if place.fingerprint):
        if is_same := place.entry.is_of(place.fingerprint) and place.entry.knows(place.rows):
            place.file.note(place.key, place.own(place.entry, place.rows))
        if not (is_same and place.rows):
            unsure.append(place)
    if not unsure:
        return []
    known = _with_entries(places, neighbours())
    by_text: dict[tuple[str | None, str], Entry] = {}
    for place in known:
        is_gone = not (place.rows and place.entry.knows(place.rows))
        for digest in (*place.entry.written, *place.entry.corrected):
            by_text |= {(content, digest): place.entry for content in (place.entry.fingerprint, *[None] * is_gone)}
    unrecorded = [place for place in unsure if place.rows and not place.entry.fingerprint]
    vacant = [place for place in unsure if not _accept(place, by_text)]
    if adopted := [place.name for place in unrecorded if place.entry.is_of(place.fingerprint) and place.corrections]:
        log.warning("mams has no record of these captions, so they count as yours, unchecked: %s", some_of(adopted))
    moves = _moves(vacant, known, {real_name(place.video) for place in places})
    left = set(moves.values())
    doubted = [place for place in vacant if place.corrections and place not in left]
    for place in doubted:
        place.file.note(place.key, replace(place.entry, doubted=_state(place)))
    stale = [place for place in vacant if place.rows and not place.corrections and place not in left]
    _carry_out(moves, [*stale, *left])
    if moves:
        log.info("the captions of renamed videos moved with them: %s", some_of([place.name for place in moves]))
    if stale:
        log.info("these videos have changed since they were captioned: %s", some_of([place.name for place in stale]))
    return doubted


def _with_entries(places: Sequence[Place], neighbours: Iterable[CaptionFile]) -> list[Place]:
    found = {(place.file, place.key): place for place in places}
    for file in dict.fromkeys([*(place.file for place in places), *neighbours]):
        for key, entry in file.entries.items():
            found.setdefault((file, key), Place(file, entry.video, file.path.parent / entry.video))
    return [place for place in found.values() if place.entry.fingerprint]


def _state(place: Place) -> list[str]:
    return [place.fingerprint or "", digest_of("".join(sorted(row.digest for row in place.rows)))]


def _accept(place: Place, by_text: dict[tuple[str | None, str], Entry]) -> bool:
    """Take the rows for those of the video's present content, if there is a reason to.

    `by_text` finds an entry by its content and a row's digest. Rows that have left their place need no content.
    """
    if not place.rows:
        return False
    entry, (content, text) = place.entry, _state(place)
    renamed, taken = (by_text.get((each, place.rows[0].digest), NOTHING) for each in (content, None))
    is_taken = taken.fingerprint not in ("", content, entry.fingerprint)
    if entry.fingerprint and not taken.doubted:  # People do give several videos the same words of their own.
        is_taken &= place.rows[0].digest in taken.written
    if renamed.fingerprint and renamed.knows(place.rows):
        entry = renamed  # The user renamed the caption with its video.
    elif entry.doubted:
        if not place.corrections or entry.doubted[0] != content or entry.doubted[1] == text:
            return False  # Only a further edit says that the user has looked.
    elif is_taken and not entry.knows(place.rows):
        # It was made for other content, and is the user's since they put it here.
        place.file.note(place.key, Entry(place.name, taken.fingerprint, corrected=taken.written + taken.corrected))
        return False
    elif entry.fingerprint and not entry.is_of(content):
        return False
    elif any(row.digest in entry.retired for row in place.corrections):
        return False  # An old copy of the file has brought them back.
    place.file.note(place.key, place.own(entry, place.rows))
    return True


def _moves(vacant: Sequence[Place], known: Sequence[Place], given: set[str]) -> dict[Place, Place]:
    """For each video whose caption stands under another name, that place."""
    wanted, donors = {place.fingerprint for place in vacant}, defaultdict[str | None, list[Place]](list)
    for place in known:
        if place.rows and place.entry.fingerprint in wanted and _was_left(place, given):
            donors[place.entry.fingerprint].append(place)
    moves = {place: donors[place.fingerprint].pop() for place in vacant if donors[place.fingerprint]}
    left = set(moves.values())
    for place in vacant:
        while place in moves and place.corrections and place not in left:  # It stays, and so blocks a chain of moves.
            left.remove(place := moves.pop(place))
    return moves


def _was_left(place: Place, given: set[str]) -> bool:
    """Whether the rows surely describe content that has gone from that name.

    Where another video has the name now, a new correction may be meant for either.
    """
    entry = place.entry
    is_copy = entry.relative and real_name(place.file.path.parent / entry.relative) in given
    if not os.path.lexists(place.video) or (is_copy and real_name(place.video) not in given):
        return not entry.doubted or entry.knows(place.rows)
    return place.fingerprint not in (None, entry.fingerprint) and entry.knows(place.rows)


def _carry_out(moves: dict[Place, Place], emptied: Sequence[Place]) -> None:
    changes: dict[CaptionFile, dict[str, Change]] = defaultdict(dict)
    data = {place.file: donor.file.path.read_bytes() for place, donor in moves.items() if place.file.is_sidecar}
    for place, donor in moves.items():
        rows = [place.file.format.renamed(row, place.name) for row in donor.rows]
        changes[place.file][place.key] = place.own(donor.entry, rows), rows
    for place in emptied:
        changes[place.file].setdefault(place.key, (Entry(place.entry.video, retired=place.retired), []))
    # While sidecars trade places, a backup is the only copy of a correction.
    for backup in [file.change(each, data.get(file)) for file, each in changes.items()]:
        if backup and moves and next(iter(moves)).file.is_sidecar:
            backup.unlink()

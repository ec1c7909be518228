"""Whatever a user does between jobs, every caption belongs to its video and no correction is lost."""

import itertools
import random
import re
from pathlib import Path

import pytest

from support.shades import killed_after, put, read_rows, write_rows

NAMES = [f"clips/{letter}.mkv" for letter in "abcde"]


class User:
    def __init__(self, model, kind, seed):
        self.model, self.kind, self.random = model, kind, random.Random(seed)
        self.out = Path(f"all.{kind}") if kind in ("jsonl", "csv") else None
        self.segments = self.random.choice([None, 1]) if kind != "srt" else 1
        self.shades, self.numbers = itertools.count(1), itertools.count()
        self.videos = {}  # the shade under each name
        self.corrections, self.deleted, self.renamed, self.named = set(), set(), set(), {}
        self.prompt = None

    def sidecar(self, name):
        return Path(name).with_suffix(f".{self.kind}")

    def rows(self):
        return read_rows(self.out) if self.out.exists() else []

    def captions(self, name):
        if self.out:
            return [row["caption"] for row in self.rows() if row["video"] == name]
        return re.findall("shade .*", self.sidecar(name).read_text()) if self.sidecar(name).exists() else []

    def add_or_replace(self):
        self.videos[name := self.random.choice(NAMES)] = next(self.shades)
        put(name, self.videos[name])

    def remove(self):
        if self.videos.pop(name := self.random.choice(NAMES), None):
            Path(name).unlink()

    def rename(self):
        """To a free name, or trading names. Now and then, the captions are renamed too."""
        first, second = self.random.sample(NAMES, 2)
        other = {first: second, second: first}
        # A correction or a leftover that is taken to another video cannot be told from one written for that video.
        with_captions = self.random.random() < 0.3 and all(
            ("mine" not in text and name in self.videos) or _shade(text) == self.videos.get(name)
            for name in other
            for text in self.captions(name)
        )
        self.videos = {other.get(name, name): shade for name, shade in self.videos.items()}
        _trade(Path(first), Path(second))
        if with_captions:
            moved = [(_shade(text), self.videos.get(other[name])) for name in other for text in self.captions(name)]
            self.renamed |= {shade for shade, _ in moved}
            self.deleted |= {shade for shade, video in moved if shade != video}  # It is taken from its own video.
            if not self.out:
                _trade(self.sidecar(first), self.sidecar(second))
            elif self.out.exists():
                write_rows(self.out, [row | {"video": other.get(row["video"], row["video"])} for row in self.rows()])
            self.job(all_videos=True)

    def correct(self):
        """A caption that is about its video, or that the last job named."""
        name = self.random.choice(NAMES)
        shade, captions = self.videos.get(name), self.captions(name)
        if (
            captions
            and shade
            and (_shade(captions[0]) == shade or (self.named.get(name) == shade and len(captions) == 1))
        ):
            new = f"shade {shade} mine{next(self.numbers)}."
            if self.out:
                rows = self.rows()
                next(row for row in rows if row["video"] == name)["caption"] = new
                write_rows(self.out, rows)
            else:
                self.sidecar(name).write_text(self.sidecar(name).read_text().replace(captions[0], new, 1))
            self.corrections = self.corrections - {captions[0]} | {new}

    def delete(self):
        name = self.random.choice(NAMES)
        self.corrections -= set(captions := self.captions(name))
        if not self.out:
            self.sidecar(name).unlink(missing_ok=True)
        elif captions:
            write_rows(self.out, [row for row in self.rows() if row["video"] != name])
            self.deleted |= set(map(_shade, captions))

    def sort(self):
        if self.out and self.out.exists():
            write_rows(self.out, sorted(self.rows(), key=lambda row: self.random.random()))

    def change_options(self):
        self.prompt = self.random.choice([None, "Who?", "Where?"])

    def run(self, given, overwrite):
        where = {"out": self.out} if self.out else {"sidecar": self.kind}
        return self.model.caption_to_files(
            given, **where, overwrite=overwrite, segments=self.segments, prompt=self.prompt
        )

    def kill(self):
        if self.videos:
            with killed_after(self.random.randrange(25)):
                self.run(sorted(self.videos), overwrite=self.random.random() < 0.3)
            self.named = {}

    def overwrite(self):
        self.job(overwrite=True)

    def job(self, overwrite=False, all_videos=False):
        if not self.videos:
            return
        given = self.random.sample(
            sorted(self.videos), len(self.videos) if all_videos or self.random.random() < 0.75 else 1
        )
        before = {name: self.captions(name) for name in NAMES}
        summary = self.run(given, overwrite)
        self.named = {name: self.videos[name] for name in summary.to_check}
        assert not summary.skipped and not (
            overwrite and (summary.to_check or summary.deleted or summary.other_options)
        )
        for name in given:
            captions, shade = self.captions(name), self.videos[name]
            if name in summary.to_check:
                assert captions == before[name] and ("mine" in str(captions) or _shade(captions[0]) in self.renamed)
            elif name in summary.deleted:
                assert not captions and shade in self.deleted
            elif shade in self.deleted and not overwrite:  # Perhaps only its first segments were.
                assert set(map(_shade, captions)) == {shade}
            else:
                assert list(map(_shade, captions)) == [shade] * (2 if self.segments else 1)
            if overwrite:
                assert set(captions) == {f"shade {shade} é {self.prompt or ''}".strip()}
        after, shades = {name: self.captions(name) for name in NAMES}, {self.videos[name] for name in given}
        for name in (name for name in NAMES if name not in given and shades.isdisjoint(map(_shade, before[name]))):
            assert after[name] == before[name]
        if not overwrite:
            assert {each for each in itertools.chain(*before.values()) if "mine" in each} <= {
                *itertools.chain(*after.values())
            }

    def check_corrections(self):
        visible = b"".join(
            path.read_bytes() for path in Path().rglob("*") if path.is_file() and ".mams" not in path.parts
        )
        assert [text for text in self.corrections if text.encode() not in visible] == []


def _shade(caption):
    return int(caption.split()[1])


def _trade(first, second):
    contents = [path.read_bytes() if path.exists() else None for path in (first, second)]
    for path, content in zip((second, first), contents, strict=True):
        path.unlink(missing_ok=True) if content is None else path.write_bytes(content)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 100))])
@pytest.mark.parametrize("kind", ["jsonl", "csv", "txt", "srt"])
def test_a_random_history(model, clips, monkeypatch, kind, seed):
    monkeypatch.setattr("os.fsync", lambda file: None)
    user = User(model, kind, seed)
    weights = {user.add_or_replace: 5, user.remove: 1, user.rename: 3, user.correct: 6, user.delete: 1, user.sort: 1}
    weights |= {user.change_options: 1, user.kill: 3, user.overwrite: 1, user.job: 4}
    for step in [*user.random.choices(list(weights), list(weights.values()), k=60), user.job]:
        print({name: (user.videos.get(name), user.captions(name)) for name in NAMES}, step.__name__)
        step()
        user.check_corrections()

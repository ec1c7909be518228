"""The formats, and what a file or a sidecar is after a crash, an edit or another writer. No model is needed."""

import csv
import json
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path

import av
import pytest

from mams import Caption, UserError
from mams.inputs import file_clips
from mams.results import Made
from mams_patches.errors import exit_on_error
from mams_patches.logs import configure_logging
from mams_tools.captions.formats import FORMATS, row_of
from mams_tools.captions.out_file import OutFile
from mams_tools.captions.sidecars import Sidecars

SETTINGS = {"model": "one"}


def made(name, text="é cat", start=0.0, progress=1):
    caption = Caption(text, Path(name), "small-1", [3], [start + 0.5], None, start=start, end=start + 2)
    return Made(str(name), caption, (start, start + 2), progress)


def rendered(kind, *results):
    texts = (FORMATS[kind].text(row_of(each, None), each, number) for number, each in enumerate(results, 1))
    return (FORMATS[kind].heading + "".join(texts)).encode()


@pytest.fixture
def video(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"video")
    return tmp_path / "a.mp4"


def caption(video, out, settings=SETTINGS, overwrite=False, most=3, text="é cat"):
    """Write up to `most` of a video's three segments into a file or a kind of sidecar. Returns how many were left."""
    with ExitStack() as cleanup:
        clips = file_clips([video])
        place = Sidecars(out, clips, overwrite) if isinstance(out, str) else OutFile(out, clips, overwrite, cleanup)
        held = place.resume(settings)
        left = [] if held.done else [n for n in range(3) if 2 * n >= held.reached.get(str(video), 0)]
        for result in (made(video, text, 2.0 * n, (n + 1) / 3) for n in left[:most]):
            place.write(row_of(result, None), result)
        return len(left)


def journal_of(file):
    return file.parent / ".mams" / f"{file.name}.journal"


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_reads_each_caption_as_one_cue_of_plain_text(kind, tmp_path):
    texts = ["<b>bold</b> & {\\an8}up\\N", "one\n\n9\n00:09:00,000 --> 00:09:01,000\ntwo", "", "12", "\x1b[31mNOTE red"]
    results = [made("a.mp4", text, 3599.0 + 2 * n) for n, text in enumerate(texts)]
    (path := tmp_path / f"a.{kind}").write_bytes(rendered(kind, *results))
    with av.open(path) as file:
        packets = [packet for packet in file.demux() if packet.size]
        shown = [packet.decode()[0].ass.decode().split(",", 8)[8] for packet in packets]
    assert [(packet.pts, packet.duration) for packet in packets] == [(3599000 + 2000 * n, 2000) for n in range(5)]
    assert shown[0].startswith({"srt": "＜b＞bold＜/b＞ & ｛＼an8｝up＼N", "vtt": "<b>bold</b> & \\{"}[kind])
    assert shown[1].startswith("one 9 00:09:00,000 --") and shown[2:] == ["…", "12", "NOTE red"]


def test_no_cell_is_a_formula_and_any_name_survives():
    names = ["=1+1.mp4", '-a,"b"\n.mp4', "caf\udce9.mp4"]
    results = [made(name, text) for name, text in zip(names, [" =SUM(A1)", "@home\n+1", "-"], strict=True)]
    rows = list(csv.DictReader(rendered("csv", *results).decode().splitlines(keepends=True)))
    assert [row["video"] for row in rows] == ["./=1+1.mp4", './-a,"b"\n.mp4', "caf\\udce9.mp4"]
    assert [row["caption"] for row in rows] == ["'=SUM(A1)", "'@home +1", "'-"]
    assert rows[0].items() >= {"start": "0.0", "end": "2.0", "module": "small-1", "times": "0.5"}.items()
    assert [json.loads(line)["video"] for line in rendered("jsonl", *results).splitlines()] == names


def test_errors_and_log_lines_cannot_steer_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging(logging.NOTSET)
    logging.getLogger("mams").warning("skipped %s", "\x1b]0;é\x07\n\u202e.mp4")
    with pytest.raises(SystemExit), exit_on_error():
        raise UserError("\x1b[2J\n.mp4 is empty")
    assert capsys.readouterr().err == "skipped \\x1b]0;é\\x07\\n\\u202e.mp4\nmams: \\x1b[2J .mp4 is empty\n"


@pytest.mark.parametrize("kind", ["jsonl", "csv", "srt", "vtt"])
def test_a_crash_at_any_point_of_a_write_is_mended(video, kind):
    out = video.with_name(f"out.{kind}")
    caption(video, out)
    whole, lines = out.read_bytes(), journal_of(out).read_bytes().splitlines(keepends=True)
    journal = text = b""
    for line in lines:
        part = json.loads(line)["text"].encode()
        states = [(journal + line[:size], text) for size in (0, 1, len(line) - 1)]
        states += [(journal + line, text + part[:size]) for size in range(0, len(part) + 1, 1 + len(part) // 12)]
        for state in states:
            journal_of(out).write_bytes(state[0])
            out.write_bytes(state[1])
            caption(video, out)
            assert out.read_bytes() == whole
        journal, text = journal + line, text + part
    assert caption(video, out) == 0


def test_a_sidecar_appears_only_whole_and_its_segments_are_not_made_twice(video):
    sidecar = video.with_suffix(".srt")
    assert (caption(video, "srt", most=2), sidecar.exists()) == (3, False)
    with journal_of(sidecar).open("ab") as file:
        file.write(b'{"video": "a.m')
    assert caption(video, "srt") == 1
    whole = sidecar.read_bytes()
    assert whole == rendered("srt", *(made(video, start=start) for start in (0, 2, 4)))
    sidecar.unlink()  # as after a kill between the journal and the sidecar
    assert (caption(video, "srt"), sidecar.read_bytes()) == (0, whole)
    assert {path.name for path in video.parent.iterdir()} == {"a.mp4", "a.srt", ".mams"}


@pytest.mark.parametrize("most", [1, 3])
@pytest.mark.parametrize("to_sidecar", [False, True])
def test_other_settings_are_refused_and_an_overwrite_goes_on_where_it_stopped(video, to_sidecar, most):
    file = video.with_suffix(".vtt")
    out, other = "vtt" if to_sidecar else file, SETTINGS | {"prompt": "Who?"}
    caption(video, out, most=most)
    for settings, message in (({"model": "two"}, "by another model"), (other, "without --prompt")):
        with pytest.raises(UserError, match=message):
            caption(video, out, settings)
    assert [caption(video, out, other, overwrite=True, most=2, text="dog") for _ in range(3)] == [3, 1, 0]
    assert file.read_text().count("dog") == 3 and "cat" not in file.read_text()
    video.write_bytes(b"another video")
    assert caption(video, out, other, overwrite=True) == 3


@pytest.mark.parametrize("edit", [lambda text: text.replace("cat", "dog"), lambda text: text + "mine\n"])
def test_edited_captions_are_kept(video, edit):
    out, sidecar = video.with_name("out.srt"), video.with_suffix(".txt")
    for place, file in ((out, out), ("txt", sidecar)):
        caption(video, place)
        file.write_text(edit(file.read_text()))
    edited = out.read_text(), sidecar.read_text()
    with pytest.raises(UserError, match="has been edited"):
        caption(video, out)
    assert caption(video, "txt") == 0
    assert (out.read_text(), sidecar.read_text()) == edited
    caption(video, out, overwrite=True)
    caption(video, "txt", overwrite=True)
    assert (out.read_text().count("é cat"), sidecar.read_text()) == (3, "é cat\n" * 3)


def test_a_file_of_someone_elses_lasts_until_there_is_a_caption_to_replace_it(video):
    (file := video.with_suffix(".srt")).write_text("mine")
    with pytest.raises(UserError, match="no record of it"):
        caption(video, file)
    assert caption(video, "srt") == 0
    assert [caption(video, out, overwrite=True, most=0) for out in (file, "srt")] == [3, 3]
    assert file.read_text() == "mine"


def test_a_second_writer_is_refused(video):
    out, clips = video.with_name("out.csv"), file_clips([video])
    with ExitStack() as cleanup:
        OutFile(out, clips, False, cleanup)
        with pytest.raises(UserError, match="another process is writing"):
            caption(video, out, overwrite=True)
    (late := Sidecars("txt", clips, False)).resume(SETTINGS)
    caption(video, "txt", most=1)
    with pytest.raises(UserError, match="another process is captioning"):
        late.write(row_of(made(video), None), made(video))


def test_a_moved_folder_goes_on_but_a_changed_or_other_video_does_not(video, tmp_path_factory):
    caption(video, video.with_name("out.srt"), most=1)
    caption(video, "txt")
    moved = shutil.copytree(video.parent, tmp_path_factory.mktemp("moved") / "copy")
    assert caption(moved / "a.mp4", moved / "out.srt", most=1) == 2
    for name in ("a.mp4", "a.mov"):
        (moved / name).write_bytes(b"another video")
    for name, out, message in (
        ("a.mp4", moved / "out.srt", "has changed since"),
        ("a.mov", moved / "out.srt", "holds the subtitles of a.mp4"),
        ("a.mov", "txt", "would share a.txt"),
    ):
        with pytest.raises(UserError, match=message):
            caption(moved / name, out)


@pytest.mark.parametrize(
    ("journal", "message"), [("[1]\n", "is damaged"), ("\0\n", "is damaged"), ('{"format": 2}\n', "newer release")]
)
def test_a_damaged_or_newer_journal_is_named(video, journal, message):
    caption(video, out := video.with_name("out.jsonl"))
    journal_of(out).write_text(journal)
    with pytest.raises(UserError, match=message):
        caption(video, out)


def test_the_longest_name_gets_a_sidecar(video):
    video = video.rename(video.with_name("a" * 251 + ".mp4"))
    assert [caption(video, "txt", most=2) for _ in range(3)] == [3, 1, 0]


def test_a_sidecar_takes_over_the_subtitles_that_out_wrote(video):
    caption(video, video.with_suffix(".srt"))
    assert caption(video, "srt") == caption(video, "srt", overwrite=True) == 0


def test_overwriting_after_the_videos_moved_keeps_no_old_row(video, tmp_path):
    caption(video, out := tmp_path / "out.jsonl")
    (tmp_path / "moved").mkdir()
    caption(moved := video.rename(tmp_path / "moved" / video.name), out, overwrite=True)
    assert out.read_bytes() == rendered("jsonl", *(made(moved, start=2.0 * n) for n in range(3)))


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("others", [0, 1])
def test_a_mended_video_is_captioned_again_and_the_others_are_kept(video, kind, others):
    (other := video.with_name("b.mp4")).write_bytes(b"other")
    caption(video, out := video.with_name(f"out.{kind}"), most=2, text="damaged")
    caption(other, out, most=3 * others)
    video.write_bytes(b"the whole video")
    assert (caption(video, out), caption(video, out)) == (3, 0)
    names = [other] * others + [video]
    assert out.read_bytes() == rendered(kind, *(made(name, start=2.0 * n) for name in names for n in range(3)))

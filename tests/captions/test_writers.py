"""Any writer gets all that is around it."""

import numpy as np
import pytest
import torch

import mams
from mams_core import ConfigError, MamsConfig, plan
from mams_patches.data.manifest import Clip, write_manifest
from mams_patches.models.options import Loading
from mams_tools.bench.real_clips import Variant, measure
from mams_tools.evaluate.evaluation import evaluate
from support.shades import Shades, put, read_rows


def test_a_new_writer_gets_folders_subtitles_and_resuming(clips):
    class Brightness(mams.Writer):
        calls = 0

        def write(self, videos, wording):
            self.calls += 1
            if self.calls == 3:
                raise KeyboardInterrupt
            return ["bright" if video.pixels.mean() > 127 else "dark" for video in videos]

    put(clips / "day.mkv", 200, seconds=4), put(clips / "later" / "night.mkv", 20, seconds=4)
    model = mams.load(Brightness(), glance="thumbnail")
    with pytest.raises(KeyboardInterrupt):
        model.caption_to_files(clips, sidecar="srt", segments=2)
    summary = model.caption_to_files(clips, sidecar="srt", segments=2)
    assert (summary.already_captioned, summary.made) == (1, 2)
    cues = "1\n00:00:00,000 --> 00:00:02,000\n{0}\n\n2\n00:00:02,000 --> 00:00:04,000\n{0}\n\n"
    assert (clips / "day.srt").read_text() == cues.format("bright")
    assert (clips / "later" / "night.srt").read_text() == cues.format("dark")


def test_a_writer_gets_the_planned_frames_with_their_times_in_the_segment():
    class Keeper(mams.Writer):
        def write(self, videos, wording):
            seen.extend(videos)
            return [wording.question] * len(videos)

    seen, pixels = [], np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8).repeat(4, 0)
    caption = mams.load(Keeper(), glance="thumbnail").caption(pixels, start=4, detail="full")
    assert (caption.module, caption.text) == ("small-2", "Describe this video in detail.")
    (video,) = seen
    assert np.array_equal(video.pixels, pixels[[4, 8]])
    assert (video.times, video.duration) == ([time - 4 for time in caption.times], 8)


@pytest.mark.parametrize("answer", [None, [None], [3], [], ["a", "b"], "a"])
def test_an_answer_that_is_not_one_text_a_video_is_named_and_not_stored(model, clips, answer):
    model.writer.write = lambda videos, wording: answer
    with pytest.raises(mams.UserError, match=r"Shades\.write must return a list with a text for each video"):
        model.caption_to_files(put(clips / "a.mkv", 1), sidecar="txt")
    assert not (clips / "a.txt").exists()


def test_it_is_scored_and_timed_like_any_other(model, clips):
    named = [
        Clip(f"{shade}", "test", (f"shade {shade} é",), video=put(clips / f"{shade}.mkv", shade)) for shade in (9, 99)
    ]
    write_manifest(manifest := clips / "manifest.jsonl", named)
    result = evaluate(model, manifest=manifest, metrics=["rouge_l"], tokenizer="python")
    assert result["rouge_l"] == pytest.approx(100) and len(read_rows(result["predictions"])) == 2
    timed = measure(Shades(), Variant(Loading(glance="thumbnail"), even_frames=2), named)
    assert (timed["captions"], timed["frames"]) == (["shade 9 é", "shade 99 é"], 2)


def test_a_plan_needs_only_the_glance_and_the_settings():
    config = MamsConfig.for_method("mams-glance", small_frames=(1, 2), glance_selection="spans")
    still, two, busy = torch.eye(4)[[[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 2, 3]],]
    routes = plan(torch.stack([still, two, busy]), config)
    assert [(route.module, len(route.frames)) for route in routes] == [("small-1", 1), ("small-2", 2), ("large", 4)]
    with pytest.raises(ConfigError, match="needs the method mams-glance"):
        plan(still[None], MamsConfig())

import json
import shutil

import pytest
import torch

from mams_patches.data.video import BadVideo
from mams_patches.errors import UserError


def test_a_wrong_video_root_is_named(script, tmp_path):
    with pytest.raises(UserError, match=r"video_root \S+ has no train-0.mp4"):
        script(tmp_path, video_root=str(tmp_path))


def test_the_stray_quote_after_video_root_is_dropped(script, inputs, tmp_path):
    captioner = script(tmp_path, "--evaluate", video_root=f'{inputs.folder / "videos"}"')
    assert captioner.config["video_root"] == str(inputs.folder / "videos")


def test_an_unreadable_training_video_is_not_skipped_or_retried(script, inputs, tmp_path):
    videos = shutil.copytree(inputs.folder / "videos", tmp_path / "videos")
    (videos / "train-1.mp4").write_text("no video")
    with pytest.raises(BadVideo, match=r"train-1\.mp4"):
        script(tmp_path, video_root=str(videos))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=absent.yaml"], "absent.yaml is not a file"),
        (["--accum_steps=5"], "do not fill one update"),
        (["--max_length=3"], "max_length must be above 3"),
        (["--mams-probe-text=caption"], "does nothing while MAMS is off"),
    ],
)
def test_flags_that_cannot_work_are_refused(script, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        script(tmp_path, *flags)


@pytest.fixture
def embedded():
    """The token ids that enter any decoder, with whether it was training."""
    seen = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.padding_idx == 0:
            seen.append((module.training, inputs[0][0].tolist()))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


@pytest.mark.parametrize(("flags", "joined", "fed"), [([], True, 1), (["--mams-fix-prompt"], False, 4)])
def test_the_prompt_stays_as_published_unless_fixed(script, embedded, tmp_path, flags, joined, fed):
    pieces = script(tmp_path, *flags).model.tokenizer.convert_ids_to_tokens
    training = next(pieces(ids) for is_training, ids in embedded if is_training)
    assert training[:4] == ["[CLS]", "a", "video", "of"]
    assert training[4].startswith("##") == joined
    assert pieces(embedded[0][1]) == training[:fed]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "rate"), [([], 1e-6 + 0.999e-3 / 4), (["--mams-fix-warmup"], 1e-6)])
def test_the_rate_dips_unless_fixed(script, inputs, tmp_path, flags, rate):
    """The last batch is number 100, after which a schedule without the dip has all but run out."""
    rows = (inputs.folder / "long.jsonl").read_text().splitlines(keepends=True)[:101]
    (tmp_path / "train.jsonl").write_text("".join(rows))
    config = {"train_file": str(tmp_path / "train.jsonl"), "batch_size_train": 1, "use_checkpoint": False}
    script(tmp_path, "--no_randaug", *flags, rate=1e-3, **config)
    last = torch.load(tmp_path / "checkpoint_00.pth")["optimizer"]["param_groups"][0]["lr"]
    assert last == pytest.approx(rate, abs=1e-6)


def test_temporal_downsampling_makes_slots_of_two_frames(script, tmp_path):
    captioner = script(tmp_path, "--temporal_downsampling", "--mams-method=mams")
    assert (captioner.adapter.slots, captioner.adapter.frames_per_slot) == (2, 2)
    assert float(json.loads((tmp_path / "log.txt").read_text().splitlines()[1])["train_loss"]) > 0

import json

import numpy as np
import pytest

from mams_patches.data.manifest import read_manifest
from mams_patches.data.video import read_frames
from mams_patches.errors import UserError
from mams_tools.demo import comparison, videos


def test_a_caption_names_exactly_the_colours_in_its_video_file(tmp_path):
    names, palette = ["", *videos.COLOURS], np.array([(40, 40, 40), *videos.COLOURS.values()])
    for index, clip in enumerate(read_manifest(videos.write_videos(tmp_path, {"train": 10}, seed=0))):
        centres = read_frames(clip.video, videos.FRAMES).pixels[:, 10:14, 10:14].mean((1, 2))
        seen = sorted(names[nearest] for nearest in np.abs(centres[:, None] - palette).sum(-1).argmin(1) if nearest)
        assert seen == clip.captions[0].split()
        assert len(seen) in (videos.MANY if index % 2 else videos.FEW)


def test_a_short_demo_reports_every_row_and_reuses_its_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "COUNTS", {"train": 32, "test": 6})
    monkeypatch.setitem(comparison.SETTINGS, "epochs", 2)
    result = comparison.run_demo(tmp_path, seed=3)
    methods = result["methods"]
    assert list(methods) == ["baseline", "mams", "mams-learned", "mams-glance", "even-frames", "random-routing"]
    assert (methods["baseline"]["video_tokens"], methods["even-frames"]["video_tokens"]) == (24, 12)
    assert methods["random-routing"]["small_share"] == methods["mams-learned"]["small_share"]
    assert (tmp_path / "explain.html").is_file()
    assert comparison.run_demo(tmp_path, seed=3) == result
    with pytest.raises(UserError, match="seed 3"):
        comparison.run_demo(tmp_path, seed=4)
    with pytest.raises(UserError, match="not a demo"):
        comparison.run_demo(tmp_path / "videos", seed=3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_our_routers_keep_the_baselines_quality(mams, tmp_path, seed):
    methods = json.loads(mams("demo", "--seed", seed, "--out", tmp_path, "--json").stdout)["methods"]
    exact = {name: row["exact"] for name, row in methods.items()}
    assert exact["baseline"] >= 0.95
    assert exact["mams-learned"] >= exact["baseline"] - 0.02
    assert methods["mams-learned"]["small_share"] >= 0.4
    assert exact["mams-learned"] > exact["random-routing"]
    assert exact["mams-glance"] >= exact["baseline"] - 0.03
    assert methods["mams-glance"]["small_share"] >= 0.4
    assert exact["even-frames"] <= 0.6

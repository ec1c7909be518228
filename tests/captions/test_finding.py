"""The containers that a folder is searched for."""

import av
import numpy as np
import pytest

from mams_patches.data.video import find_videos, read_frames


@pytest.mark.parametrize("name", ["a.MXF", "a.vob", "a.m2v", "a.nut", "a.asf"])
def test_a_less_common_container_is_found_and_read(tmp_path, name):
    with av.open(tmp_path / name, "w") as file:
        stream = file.add_stream("wmv2" if name == "a.asf" else "mpeg2video", rate=25, width=64, height=48)
        for shade in [40] * 25 + [200] * 25:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), shade, np.uint8), "rgb24")))
        file.mux(stream.encode(None))
    (found,) = find_videos([tmp_path])
    assert read_frames(found, 2).pixels.mean((1, 2, 3)) == pytest.approx([40, 200], abs=4)

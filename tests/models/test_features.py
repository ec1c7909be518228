import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import ViTConfig, ViTForImageClassification

from mams_patches.data.manifest import load_features, read_manifest
from mams_patches.data.video import write_video
from mams_patches.errors import UserError
from mams_patches.models.features import FeatureExtractor
from mams_tools.prepare.pipeline import Request, prepare_manifest

PICTURES = np.random.default_rng(0).integers(0, 256, (14, 16, 16, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A classifier, whose checkpoint has no pooler."""
    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    network = ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, **sizes)).eval()
    network.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    with torch.no_grad():
        pixels = torch.from_numpy(PICTURES).permute(0, 3, 1, 2) / 127.5 - 1
        return str(folder), network.vit(pixels).last_hidden_state[:, 0].numpy()


@pytest.fixture
def video(tmp_path):
    write_video(tmp_path / "videos/a.mp4", PICTURES, 4)
    return tmp_path / "videos/a.mp4"


def test_one_row_a_second_from_its_middle_frame(model, video):
    name, by_frame = model
    extractor = FeatureExtractor(name)
    np.testing.assert_allclose(extractor.extract(video), by_frame[[2, 6, 10, 13]], atol=1e-4)
    np.testing.assert_allclose(extractor.extract(video, 1.0, 3.0), by_frame[[6, 10]], atol=1e-4)


def test_long_video_is_read_in_windows(model, tmp_path):
    name, by_frame = model
    order = np.arange(300) % len(PICTURES)
    write_video(tmp_path / "long.mp4", PICTURES[order], 1)
    np.testing.assert_allclose(FeatureExtractor(name).extract(tmp_path / "long.mp4"), by_frame[order], atol=1e-4)


def test_prepare_records_the_model_and_resumes(model, video, tmp_path):
    (tmp_path / "c.csv").write_text("video,caption\na,noise\n")
    request = Request("custom", [tmp_path / "c.csv"], tmp_path / "m.jsonl", video.parent, feature_model=model[0])
    prepare_manifest(request)
    [clip] = read_manifest(request.out)
    assert clip.video == video
    np.testing.assert_array_equal(load_features(clip), FeatureExtractor(clip.feature_model).extract(video))
    written = clip.features.stat().st_ino
    prepare_manifest(request)
    assert read_manifest(request.out)[0].features.stat().st_ino == written


def test_works_without_torchvision(model, video, tmp_path):
    code = (
        "import sys; sys.modules['torchvision'] = None; import numpy;"
        "from mams_patches.models.features import FeatureExtractor;"
        "numpy.save(sys.argv[3], FeatureExtractor(sys.argv[1]).extract(sys.argv[2]))"
    )
    subprocess.run([sys.executable, "-c", code, model[0], video, tmp_path / "rows.npy"], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), model[1][[2, 6, 10, 13]], atol=1e-4)


def test_folder_without_a_model(tmp_path):
    with pytest.raises(UserError, match="cannot load the image model"):
        FeatureExtractor(str(tmp_path))


@pytest.mark.slow
def test_dinov2_tells_real_clips_apart(real_data):
    extractor = FeatureExtractor("facebook/dinov2-small")
    one, other = (
        extractor.extract(real_data / f"msvd-16/videos/{name}.avi")
        for name in ("IhwPQL9dFYc_124_129", "BtQtRGI0F2Q_15_20")
    )
    assert one.shape == other.shape == (5, 384)
    assert np.linalg.norm(one[0] - one[1]) < np.linalg.norm(one[0] - other, axis=1).min()

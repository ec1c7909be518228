"""A small random SmolVLM, saved as transformers saves the real one, and videos whose routes are known."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mams
from mams_patches.data.manifest import Clip, write_manifest
from mams_patches.data.video import write_video

SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<global-img>",
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
]
SCENES = {"still": 1, "two": 2, "four": 4, "busy": 8}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    letters = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    pieces.add_special_tokens(SPECIAL)
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
    pictures = transformers.SmolVLMImageProcessor(**sizes)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token=SPECIAL[0])
    videos = transformers.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=64)
    transformers.SmolVLMProcessor(pictures, tokenizer, videos, image_seq_len=4).save_pretrained(folder)

    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Large weights, so that a caption changes with any token of the prompt or the video.
    shape["initializer_range"] = 0.5
    config = transformers.SmolVLMConfig(
        vision_config={**shape, "image_size": 32, "patch_size": 8},
        text_config={**shape, "model_type": "llama", "vocab_size": len(letters), "pad_token_id": 0},
        image_token_id=SPECIAL.index("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.SmolVLMForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(eos_token_id=len(SPECIAL) - 1, pad_token_id=0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def model(folder):
    return mams.load(folder, precision="fp32", glance="thumbnail")


@pytest.fixture(scope="session")
def frames():
    """For each name, 8 frames of 40 x 56 that show that many unrelated scenes, one after another."""
    random = np.random.default_rng(0)

    def draw(scenes):
        blocks = random.integers(30, 226, size=(scenes, 5, 7, 3)).repeat(8 // scenes, 0).repeat(8, 1).repeat(8, 2)
        return (blocks + random.integers(-20, 21, size=blocks.shape)).astype(np.uint8)

    return {name: draw(scenes) for name, scenes in SCENES.items()}


@pytest.fixture(scope="session")
def videos(frames, tmp_path_factory):
    """Those frames as files of 16 s."""
    folder = tmp_path_factory.mktemp("scenes")
    for name, pixels in frames.items():
        write_video(folder / f"{name}.mkv", pixels, fps=0.5)
    return {name: folder / f"{name}.mkv" for name in frames}


@pytest.fixture(scope="session")
def manifest(videos, tmp_path_factory):
    path = tmp_path_factory.mktemp("manifest") / "manifest.jsonl"
    write_manifest(path, [Clip(name, "test", (f"a {name} video",), video=video) for name, video in videos.items()])
    return path

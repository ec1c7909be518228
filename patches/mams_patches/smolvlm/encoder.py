"""From one frame to its tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.image_processing_base import ImageProcessingMixin

from mams_patches.errors import UserError
from mams_patches.models.int8 import quantize_linear_layers

# transformers' processor makes the same choice, but needs torchvision.
_RESAMPLING = "lanczos" if torch.__version__ >= "2.12" else "bicubic"


class FrameEncoder:
    def __init__(self, model: Any, processor: Mapping[str, Any], int8: bool) -> None:
        self.vision, self.connector = model.model.vision_model, model.model.connector
        self.side, self.longest_edge = model.config.vision_config.image_size, processor["size"]["longest_edge"]
        self.mean, self.std = (torch.tensor(processor[key])[:, None, None] * 255 for key in ("image_mean", "image_std"))
        # The patches come out transposed, and every layer would then copy them twice.
        self.vision.embeddings.register_forward_hook(lambda module, inputs, patches: patches.contiguous())
        if int8:
            quantize_linear_layers(self.vision.encoder)
            for layer in self.vision.encoder.layers:
                if self.vision.config.hidden_act == "gelu_pytorch_tanh":
                    layer.mlp.activation_fn = nn.GELU()  # Much faster than the tanh form, and within 0.0005 of it.

    def pixels(self, frame: np.ndarray, side: int | None = None) -> Tensor:
        """uint8 [H, W, 3] as [3, side, side], through the two resizings that the model was trained with."""
        picture = torch.from_numpy(frame).permute(2, 0, 1)[None]
        for size in (_fitted(frame.shape[0], frame.shape[1], self.longest_edge), (side or self.side,) * 2):
            picture = nn.functional.interpolate(picture, size, mode=_RESAMPLING, antialias=True)
        return (picture[0].float() - self.mean) / self.std

    def __call__(self, frames: list[np.ndarray], side: int | None = None) -> Tensor:
        """Tokens [frames, P, D]. A CPU is fastest on one frame at a time, which stays in its cache."""
        pixels = torch.stack([self.pixels(frame, side) for frame in frames]).to(self.vision.device, self.vision.dtype)
        groups = pixels.split(1 if pixels.is_cpu else len(pixels))
        return torch.cat([self.connector(self.vision(group).last_hidden_state) for group in groups])


def processor_settings(folder: Path) -> Mapping[str, Any]:
    """How the model's frames are resized and normalised, wherever the transformers that saved it put that."""
    try:
        stated, _ = ImageProcessingMixin.get_image_processor_dict(folder)
        return {key: stated[key] for key in ("size", "image_mean", "image_std")}
    except (OSError, ValueError, KeyError):
        raise UserError(
            f"{folder} has no usable preprocessor_config.json; save the processor beside the model"
        ) from None


def _fitted(height: int, width: int, longest_edge: int) -> tuple[int, int]:
    ratio = width / height
    short = int(longest_edge / ratio if width >= height else longest_edge * ratio)
    short = max(short + short % 2, 1)
    return (short, longest_edge) if width >= height else (longest_edge, short)

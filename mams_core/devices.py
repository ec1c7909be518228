"""The little that the method knows of ranks and devices."""

import torch
from torch import Tensor, distributed


def rank_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`. Only CUDA can safely take it without waiting for the work in its queue."""
    return tensor.to(device, non_blocking=device.type == "cuda")

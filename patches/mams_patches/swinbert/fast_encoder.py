"""Video Swin for inference, on one list of tokens that is never padded, rolled or masked.

A block mixes tokens only within a window, and its mask cuts a shifted window into boxes that do not see each other.
So each box is a window of its own here, and a block takes a few of them at a time through all of its layers.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mams_patches.hooks import Hooks
from mams_patches.models.fast_layers import encoder_layer

Size = tuple[int, ...]
_PIECE = 2**20  # elements. On a CPU, the first stages' tensors of 100 MB cost more to page in than to compute.


@dataclass(frozen=True)
class _Piece:
    tokens: Tensor
    """[n]: the rows of its boxes' tokens, box after box. Padding has the spare last row."""
    runs: list[tuple[int, int]]
    """For each run of boxes of one kind: that kind, and how many tokens they have."""


def encode_by_windows(hooks: Hooks, swin: Any) -> None:
    def forward(pixels: Tensor) -> Tensor:
        grid = swin.patch_embed(pixels).movedim(1, -1)
        for stage in swin.layers:
            states = functional.pad(grid.flatten(0, -2), (0, 0, 0, 1)).contiguous()
            for block in stage.blocks:
                _block_(block, states, tuple(grid.shape[:-1]))
            grid = states[:-1].view(grid.shape)
            grid = grid if stage.downsample is None else stage.downsample(grid)
        encoded: Tensor = swin.norm(grid).movedim(-1, 1)
        return encoded

    hooks.replace(swin, "forward", forward)


def _block_(block: Any, states: Tensor, shape: Size) -> None:
    attention, mlp, padding = block.attn, block.mlp, len(states) - 1
    limit = max(_PIECE // states.shape[1], 1) if states.is_cpu else len(states)
    kinds, pieces = _layout(shape, tuple(block.window_size), tuple(block.shift_size), limit, states.device)
    biases = [_position_bias(attention, places) for places in kinds]
    is_padded = sum(len(piece.tokens) for piece in pieces) > padding
    for piece in pieces:
        tokens = states.index_select(0, piece.tokens)
        normed = block.norm1(tokens)
        if is_padded:
            normed.masked_fill_(piece.tokens[:, None] == padding, 0)
        projected = encoder_layer(attention.qkv, normed).split([count for _, count in piece.runs])
        attended = [_attend(attention, run, biases[kind]) for run, (kind, _) in zip(projected, piece.runs, strict=True)]
        tokens += encoder_layer(attention.proj, torch.cat(attended) if len(attended) > 1 else attended[0])
        tokens += encoder_layer(mlp.fc2, torch.ops.aten.gelu_(encoder_layer(mlp.fc1, block.norm2(tokens))))
        states.index_copy_(0, piece.tokens, tokens)


def _position_bias(attention: Any, places: Tensor) -> Tensor:
    """[1, heads, N, N] for the N `places` of a window."""
    offsets = attention.relative_position_index[places][:, places].view(1, -1)
    table: Tensor = attention.relative_position_bias_table.T.contiguous()
    return table.gather(1, offsets.expand(len(table), -1)).view(1, -1, len(places), len(places))


def _attend(attention: Any, projected: Tensor, bias: Tensor) -> Tensor:
    heads, size = bias.shape[1:3]
    query, key, value = projected.unflatten(0, (-1, size)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(query, key, value, bias.to(query.dtype), scale=attention.scale)
    return attended.transpose(1, 2).reshape(len(projected), -1)


@functools.lru_cache(maxsize=64)
def _layout(
    shape: Size, window: Size, shift: Size, limit: int, device: torch.device
) -> tuple[list[Tensor], list[_Piece]]:
    """For a grid of `shape` [videos, D, H, W]: each kind of box as its places in a window, and the boxes in pieces.

    A piece has at most `limit` tokens, or one box.
    """
    kinds: list[Tensor] = []
    pieces: list[_Piece] = []
    for kind, (places, boxes) in enumerate(_boxes(shape, window, shift)):
        kinds.append(places.to(device))
        for run in boxes.to(device).split(max(limit // len(places), 1)):
            fits = pieces and len(pieces[-1].tokens) + run.numel() <= limit
            last = pieces.pop() if fits else _Piece(run.new_empty(0), [])
            pieces.append(_Piece(torch.cat([last.tokens, run.flatten()]), [*last.runs, (kind, run.numel())]))
    return kinds, pieces


def _boxes(shape: Size, window: Size, shift: Size) -> Iterator[tuple[Tensor, Tensor]]:
    """Each kind's N places in a window, and the rows [boxes, N] of the tokens there."""
    videos, *sides = shape
    # A side that one window holds is not shifted.
    shift = tuple(by * (side > size) for side, size, by in zip(sides, window, shift, strict=True))
    window = tuple(map(min, sides, window))
    counts = [-(-side // size) for side, size in zip(sides, window, strict=True)]
    rows = torch.full((videos, *map(math.prod, zip(counts, window, strict=True))), math.prod(shape))
    rows[:, : sides[0], : sides[1], : sides[2]] = torch.arange(math.prod(shape)).view(shape)
    rows = rows.roll([-by for by in shift], (1, 2, 3)).view(videos, *itertools.chain(*zip(counts, window, strict=True)))
    rows, places = rows.permute(0, 1, 3, 5, 2, 4, 6), torch.arange(math.prod(window)).view(window)
    for spans in itertools.product(*map(_spans, shift)):
        windows, inside = zip(*spans, strict=True)
        yield places[inside].flatten(), rows[(slice(None), *windows, *inside)].flatten(4).flatten(0, 3)


def _spans(shift: int) -> list[tuple[slice, slice]]:
    """Along one side: some windows, and a part of each. The last window holds what was rolled round from the start."""
    whole, last = slice(None), slice(-1, None)
    return [(slice(-1), whole), (last, slice(-shift)), (last, slice(-shift, None))] if shift else [(whole, whole)]

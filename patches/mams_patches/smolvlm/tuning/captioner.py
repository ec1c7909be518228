"""SmolVLM with LoRA adapters, and the batches that it reads."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from mams_core import Batch, Glance
from mams_patches.data.manifest import Clip
from mams_patches.data.prefetch import batched, in_few_threads
from mams_patches.files import cache_dir, sha256
from mams_patches.models.captioner import Captioner
from mams_patches.models.decoder_only import packed
from mams_patches.models.glance import Footage, FrozenGlance
from mams_patches.models.kernels import attends_by_head, packs_linear_layers
from mams_patches.models.options import MAX_TOKENS, Wording
from mams_patches.models.precision import choose_precision, float_type
from mams_patches.models.writer import Prediction
from mams_patches.smolvlm.adapter import SmolVlmAdapter
from mams_patches.smolvlm.model import FrameEncoder, Parts
from mams_patches.smolvlm.text import Prompter
from mams_patches.smolvlm.tuning.attention import attend_in_blocks
from mams_patches.smolvlm.tuning.base_model import find_base_model, find_glance, glance_version
from mams_patches.smolvlm.tuning.cache import CachedFootage, TokenCache
from mams_patches.smolvlm.tuning.settings import SmolVlmSettings
from mams_patches.smolvlm.videos import encoded_whole, glanced

_ADAPTER = ".lora_"
_VIDEOS_AT_ONCE = 8  # when a GPU captions; each holds its sampled frames at their full size
Sample = tuple[Clip, list[list[int]]]
Loaded = tuple[Sequence[Clip | Footage], dict[str, Tensor]]


class _Samples(Dataset[Sample]):
    """Each is a clip with a draw of its captions."""

    def __init__(self, clips: Sequence[Clip], prompter: Prompter, settings: SmolVlmSettings) -> None:
        self.clips, self.prompter, self.settings = clips, prompter, settings

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Sample:
        clip = self.clips[index]
        captions = random.sample(clip.captions, min(len(clip.captions), self.settings.captions_per_sample))
        return clip, [self.prompter.answer(caption)[: self.settings.max_tokens] for caption in captions]


class TunedCaptioner(Captioner):
    """`model` holds what is trained. A frozen encoder stays outside it, where no engine changes its precision."""

    adapter: SmolVlmAdapter

    def __init__(self, settings: SmolVlmSettings, assets: Path) -> None:
        self.settings, self.assets, self.least_batch = settings, assets, settings.eval_batch_size
        folder, checksum = find_base_model(settings.model, assets)
        self._version = checksum + sha256(folder / "config.json")
        self.parts = Parts.load(folder, "fp32", torch.device("cpu"), settings.frames)
        self.adapter = self.parts.adapter
        attend_in_blocks(self.adapter.large.language)
        self.model = nn.ModuleDict({"generator": self.adapter.large})
        if settings.tune_encoder:
            self.model["encoder"] = self.parts.encoder.vision
        for part in self.model.values():
            _add_lora(part, settings.lora_rank, settings.lora_alpha)
        self.word(Wording())

    def load(self, clips: Sequence[Clip], *, with_captions: bool = False) -> Iterable[Loaded]:
        if with_captions:
            samples = _Samples(clips, self.adapter.prompter, self.settings)
            return DataLoader(samples, self.settings.micro_batch, collate_fn=_collate)
        videos = in_few_threads(self._footage, clips, self._threads)
        return ((batch, {}) for batch in batched(videos, 1 if self._device.type == "cpu" else _VIDEOS_AT_ONCE))

    def predictions(self, groups: Iterable[Sequence[Clip]], eager: bool = False) -> Iterator[Prediction]:
        """Decoded clips come one at a time, and a GPU's encoder should get several."""
        if self._device.type == "cpu":
            return super().predictions(groups, eager)
        return super().predictions(batched(itertools.chain.from_iterable(groups), _VIDEOS_AT_ONCE))

    def encode(self, loaded: Loaded) -> Batch | Glance:
        videos = list(in_few_threads(self._footage, loaded[0], self._threads))
        extras = {name: value.to(self._device) for name, value in loaded[1].items()}
        if self.mams is not None and self.mams.config.glances:
            return glanced(videos, self._look, self._encode, self._device, self.settings.small_image_size, **extras)
        return encoded_whole(videos, self._encode, self._device, **extras)

    def loss(self, loaded: Loaded) -> Tensor:
        batch = self.encode(loaded)
        if self.mams is not None:
            total: Tensor = self.mams(batch).total
            return total
        assert isinstance(batch, Batch)
        result = self.adapter.loss(self.adapter.large, batch)
        return result.sums.sum() / result.counts.sum()

    def limit_search(self, beams: int | None, tokens: int) -> None:
        """`full` writes on to the end that the model has learnt, which may come after several sentences."""
        longest = min(tokens, self.settings.max_tokens or MAX_TOKENS["full"])
        self.adapter.wording = Wording("full", self.settings.prompt, longest, beams or self.settings.beams)

    def text(self, caption: list[int]) -> str:
        return self.adapter.text(caption)

    def fix_length(self, steps: int) -> None:
        self.adapter.ends, self.adapter.wording = (
            [-1],
            Wording("full", self.settings.prompt, steps, self.settings.beams),
        )

    def narrow(self) -> None:
        """For captioning on a CPU: the language model takes the encoder's floats, as the published one does."""
        if self._device.type == "cpu":
            for generator in self.generators():
                for weight in generator.parameters():  # The rotary frequencies are buffers, and need fp32.
                    weight.data = weight.data.to(float_type(self._precision, self._device))

    @functools.cached_property
    def glance(self) -> FrozenGlance:
        return FrozenGlance(find_glance(self.settings.glance, self.assets), self._device)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def _threads(self) -> int:
        """Those that decode. On a CPU the model needs every core."""
        return 1 if self._device.type == "cpu" else torch.get_num_threads()

    @functools.cached_property
    def _precision(self) -> str:
        if self.settings.tune_encoder:
            return "fp32"
        if self.settings.encoder_precision in ("auto", "int8") and self._device.type == "cpu" and packs_linear_layers():
            return "int8"
        return choose_precision(self.settings.encoder_precision, self._device)

    @functools.cached_property
    def _encoder(self) -> FrameEncoder:
        """Built when a frame is first missing from the cache, and so after the model has found its device."""
        encoder = self.parts.encoder
        encoder.place(self._device, None if self.settings.tune_encoder else float_type(self._precision, self._device))
        if self._precision == "int8":
            encoder.quantize()
        return encoder

    @functools.cached_property
    def _cache(self) -> TokenCache:
        numbers = f"{self._precision} {float_type(self._precision, self._device)}"
        numbers += " by head" if self._precision == "int8" and attends_by_head() else ""
        numbers += " packed" if self._precision == "int8" and packs_linear_layers() else ""
        glances = self.mams is not None and self.mams.config.glances
        glance = glance_version(self.settings.glance, self.assets) if glances else ""
        return TokenCache(cache_dir() / "tokens", f"{self._version} {self.parts.encoder.recipe} {numbers}", glance)

    def _footage(self, clip: Clip | Footage) -> Footage:
        """Only a manifest's clips are cached. A video that is given by its path is captioned once."""
        if isinstance(clip, Footage):
            return clip
        is_cached = self.settings.cache_frames and clip.split is not None and not self.settings.tune_encoder
        frames = self.settings.frames
        video = CachedFootage(clip, frames, self._cache) if is_cached else Footage(clip, frames)
        _ = video.seconds  # That decodes it, unless the cache knows it. Here, because this runs beside the model.
        return video

    def _look(self, thumbnails: Tensor) -> Tensor:
        """The glance is loaded only when the cache lacks a video."""
        return self.glance(thumbnails)

    def _encode(self, frames: Iterable[np.ndarray], side: int | None) -> Tensor:
        if self.settings.tune_encoder:
            return self._encoder(frames, side)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return self._encoder(frames, side).float()


def _collate(samples: Sequence[Sample]) -> Loaded:
    clips, captions = zip(*samples, strict=True)
    return clips, packed(captions)


def _add_lora(module: nn.Module, rank: int, alpha: float) -> None:
    """LoRA on each linear layer inside `module`, whose own weights are frozen and left out of its `state_dict`."""
    import peft  # It takes seconds to import, and captioning without a run needs none of it.

    layers = [name for name, part in module.named_modules() if isinstance(part, nn.Linear) and name != "head"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers), module)
    module.register_state_dict_post_hook(_keep_only_the_adapter)
    module.register_load_state_dict_pre_hook(_keep_the_frozen_weights)


def _keep_only_the_adapter(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name in [name for name in state if name.startswith(prefix) and _ADAPTER not in name]:
        del state[name]


def _keep_the_frozen_weights(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    named = module.named_parameters(remove_duplicate=False)
    state.update({prefix + name: weight for name, weight in named if _ADAPTER not in name})

"""A UniVL model with its tokenizer, and MAMS attached to it."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from mams_core import Batch
from mams_patches.runtime.backbone import Captioner
from mams_patches.runtime.hooks import Hooks
from mams_patches.runtime.manifest import Clip
from mams_patches.univl import export
from mams_patches.univl.adapter import UniVLAdapter, as_batch
from mams_patches.univl.rows import model_rows
from mams_patches.univl.search import upstream_search
from mams_patches.univl.settings import UniVLSettings


class UniVLCaptioner(Captioner):
    model: Any
    adapter: UniVLAdapter

    def __init__(self, script: dict[str, Any], model: Any, settings: UniVLSettings | None) -> None:
        """`settings` are a run's; a script that was started directly has none, and reads no clips."""
        args = model.task_config
        self.script, self.model, self.settings = script, model, settings
        self.tokenizer = script["BertTokenizer"].from_pretrained(args.bert_model, do_lower_case=args.do_lower_case)
        self.adapter = UniVLAdapter(model, functools.partial(upstream_search, script, self.tokenizer))

    def train_through_mams(self, hooks: Hooks) -> None:
        def forward(original: Callable[..., Any], *inputs: Tensor, **targets: Tensor) -> Any:
            if not self.model.training:
                return original(*inputs, **targets)
            captions = {
                "caption": targets["input_caption_ids"],
                "caption_mask": targets["decoder_mask"],
                "labels": targets["output_caption_ids"],
            }
            return self.model.mams(self._encode(*inputs, **captions)).total

        hooks.wrap(self.model, "forward", forward)

    def batches(self, clips: Sequence[Clip]) -> Iterator[Batch]:
        assert self.settings is not None
        args = self.model.task_config
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            export.export_clips(folder, clips, functools.partial(model_rows, self.settings), with_captions=False)
            files = (folder / export.IDS, folder / export.TEXTS, folder / export.FEATURES)
            samples = self.script["Youcook_Caption_DataLoader"](
                *files, self.tokenizer, max_words=args.max_words, max_frames=args.max_frames
            )
        return self.encode_samples(samples, self.settings.eval_batch_size)

    def encode_samples(self, samples: Any, batch_size: int) -> Iterator[Batch]:
        """Encode one of upstream's data sets."""
        device = next(self.model.parameters()).device
        for loaded in DataLoader(samples, batch_size):
            text_ids, text_mask, segments, video, video_mask = (part.to(device) for part in loaded[:5])
            yield self._encode(text_ids, segments, text_mask, video, video_mask)

    def text(self, caption: list[int]) -> str:
        pieces = self.tokenizer.convert_ids_to_tokens(caption)
        end = next((place for place, piece in enumerate(pieces) if piece in ("[SEP]", "[PAD]")), None)
        return " ".join(pieces[:end]).replace(" ##", "").strip("#").strip()

    def _encode(
        self, ids: Tensor, segments: Tensor, text_mask: Tensor, video: Tensor, video_mask: Tensor, **captions: Tensor
    ) -> Batch:
        encoded_text, encoded_video = self.model.get_sequence_visual_output(ids, segments, text_mask, video, video_mask)
        return as_batch(encoded_text, encoded_video, text_mask, video_mask, **captions)

"""SmolVLM's generator, its language model, for MAMS. Every module shares it, and they differ only in their frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StoppingCriteria, StoppingCriteriaList

from mams_core import Adapter, Batch
from mams_patches.errors import UserError
from mams_patches.models.options import Wording
from mams_patches.smolvlm.prompt import QUESTIONS, Prompter
from mams_patches.smolvlm.sentences import sentence_ends

FRAMES = 8
MAX_TOKENS = {"brief": 48, "full": 256}


class SmolVlmAdapter(Adapter):
    """A batch's extras are each frame's `times` and the video's `duration`, in seconds."""

    slots = FRAMES

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.model, self.large, self.prompter = model, model.model.text_model, prompter
        self.width = model.config.text_config.hidden_size
        self.wording = Wording()

    def generate(self, generator: nn.Module, batch: Batch, **options: Any) -> Sequence[list[int]]:
        """Each video's new token ids, from transformers' own `generate`."""
        detail = self.wording.detail or "brief"
        max_tokens = self.wording.max_tokens or MAX_TOKENS[detail]
        ids, mask = self._prompts(batch, self.wording.prompt or QUESTIONS[detail])
        if ids.shape[1] + max_tokens > (room := self.model.config.text_config.max_position_embeddings):
            raise UserError(
                f"the frames and the prompt take {ids.shape[1]} of the model's {room} tokens, "
                f"which leaves no room for {max_tokens} more; shorten --prompt or lower --max-tokens"
            )
        inputs = self.model.get_input_embeddings()(ids)
        inputs[ids == self.model.config.image_token_id] = batch.tokens[batch.valid].flatten(0, 1).to(inputs.dtype)
        found = self.model.generate(
            inputs_embeds=inputs,
            attention_mask=mask,
            max_new_tokens=max_tokens,
            num_beams=self.wording.beams or 1,
            do_sample=False,
            use_cache=True,
            stopping_criteria=StoppingCriteriaList([_SentenceEnded(self.prompter)] if detail == "brief" else []),
            **options,
        )
        return list(found.tolist())

    def _prompts(self, batch: Batch, question: str) -> tuple[Tensor, Tensor]:
        """Their ids and mask [B, N], padded on the left."""
        columns = batch.extras["times"].tolist(), batch.valid.sum(-1).tolist(), batch.extras["duration"].tolist()
        rows = [self.prompter.ids(times[:n], duration, question) for times, n, duration in zip(*columns, strict=True)]
        longest = max(map(len, rows))
        ids = batch.slots.new_tensor([[-1] * (longest - len(row)) + row for row in rows])
        return ids.clamp_min(0), (ids >= 0).long()


class _SentenceEnded(StoppingCriteria):
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter

    def __call__(self, written: Tensor, scores: Any, **options: Any) -> Tensor:
        ended = [any(sentence_ends(self.prompter.text(ids))) for ids in written.tolist()]
        return torch.tensor(ended, device=written.device)

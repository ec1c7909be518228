"""SmolVLM's generator, its language model, for MAMS. Every module shares it, and they differ only in their frames."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mams_core import Adapter, Batch
from mams_patches.errors import UserError
from mams_patches.models.cached_search import beam_search
from mams_patches.models.options import Wording
from mams_patches.smolvlm.prompt import QUESTIONS, Prompter
from mams_patches.smolvlm.search import CachedDecoder, LikeliestCaption
from mams_patches.smolvlm.sentences import sentence_ends

FRAMES = 8
MAX_TOKENS = {"brief": 48, "full": 256}
BEAMS = {"brief": 3, "full": 1}


class SmolVlmAdapter(Adapter):
    """A batch's extras are each frame's `times` and the video's `duration`, in seconds."""

    slots = FRAMES

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.model, self.large, self.prompter = model, model.model.text_model, prompter
        self.width = model.config.text_config.hidden_size
        stated = model.generation_config.eos_token_id
        self.ends: list[int] = [prompter.end, *(stated if isinstance(stated, list) else [stated])]
        self.wording = Wording()

    def generate(self, generator: nn.Module, batch: Batch, **options: Any) -> Sequence[list[int]]:
        """Each video's new token ids."""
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
        beams = min(self.wording.beams or BEAMS[detail], self.model.config.text_config.vocab_size)
        rules = LikeliestCaption(beams, max_tokens, self.ends[0], self._is_complete)
        return beam_search(CachedDecoder(self.model, inputs, mask), ids[:, :0], rules)

    def _is_complete(self, ids: list[int], following: int) -> bool:
        if any(end in ids for end in self.ends):
            return True
        if self.wording.detail == "full":
            return False
        text = self.prompter.text(ids)
        longer = f"{text} " if following in self.ends else self.prompter.text([*ids, following])
        return any(end <= len(text) for end in sentence_ends(longer))

    def _prompts(self, batch: Batch, question: str) -> tuple[Tensor, Tensor]:
        """Their ids and mask [B, N], padded on the left."""
        columns = batch.extras["times"].tolist(), batch.valid.sum(-1).tolist(), batch.extras["duration"].tolist()
        rows = [self.prompter.ids(times[:n], duration, question) for times, n, duration in zip(*columns, strict=True)]
        longest = max(map(len, rows))
        ids = batch.slots.new_tensor([[-1] * (longest - len(row)) + row for row in rows])
        return ids.clamp_min(0), (ids >= 0).long()

"""What upstream's BERT and tokenizer expect of transformers 4.14.1, on transformers 5."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.injection.stand_ins.downloads import bert_file
from mams_patches.mplug2.weights.bert import load_bert

_MASKED = -1e4  # finite in fp16


def restore_old_interface(hooks: Hooks) -> None:
    """Imports upstream's two modules, so call it before anything else does."""
    logging = importlib.import_module("transformers.utils.logging")
    hooks.callback(logging.set_verbosity, logging.get_verbosity())
    modeling_utils, pytorch_utils, tokenization = (
        importlib.import_module(f"transformers.{name}")
        for name in ("modeling_utils", "pytorch_utils", "tokenization_python")
    )
    with Hooks() as importing:
        for name in ("apply_chunking_to_forward", "prune_linear_layer"):
            importing.set(modeling_utils, name, getattr(pytorch_utils, name))
        importing.set(modeling_utils, "find_pruneable_heads_and_indices", _refuse_pruning)
        importing.set(sys.modules, "transformers.tokenization_utils", tokenization)
        base = importlib.import_module("models.modeling_mplug2").BertPreTrainedModel
        tokenizers = importlib.import_module("models.tokenization_bert")

    hooks.set(base, "init_weights", _init_weights)
    hooks.set(base, "get_head_mask", _get_head_mask)
    hooks.set(base, "invert_attention_mask", _invert_attention_mask)
    # The stock loader leaves garbage in `latents` and `position_ids`, unties the head, and says nothing.
    hooks.replace(base, "from_pretrained", classmethod(_model_from_pretrained))

    def construct_tokenizer(original: Callable[..., None], tokenizer: Any, vocab_file: str, **options: Any) -> None:
        tokenizer.vocab = tokenizers.load_vocab(vocab_file)  # The base constructor now reads it.
        original(tokenizer, vocab_file, clean_up_tokenization_spaces=True, **options)

    hooks.wrap(tokenizers.BertTokenizer, "__init__", construct_tokenizer)
    hooks.replace(tokenizers.BertTokenizer, "from_pretrained", classmethod(_tokenizer_from_pretrained))


def _model_from_pretrained(kind: Any, source: str, *, config: Any, **options: Any) -> Any:
    model = kind(config, **options)
    load_bert(model, source)
    return model.eval()


def _tokenizer_from_pretrained(kind: Any, source: str) -> Any:
    tokenizer = kind(str(bert_file(source, "vocab.txt")))
    if (tokenizer.cls_token_id, tokenizer.sep_token_id) != (101, 102):
        raise UserError(f"mPLUG-2 needs [CLS] and [SEP] at ids 101 and 102; use an uncased BERT's, not {source}")
    return tokenizer


def _init_weights(model: Any) -> None:
    model.apply(model._init_weights)
    if hasattr(model, "cls"):
        model.get_output_embeddings().weight = model.bert.get_input_embeddings().weight


def _get_head_mask(model: Any, head_mask: Tensor | None, layers: int) -> list[None]:
    return [None] * layers if head_mask is None else _refuse_pruning()


def _invert_attention_mask(model: Any, visible: Tensor) -> Tensor:
    rows = visible[:, None] if visible.dim() == 2 else visible
    added: Tensor = (1 - rows[:, None].to(model.dtype)) * _MASKED
    return added


def _refuse_pruning(*args: Any) -> NoReturn:
    raise UserError("transformers 5 can neither prune nor mask attention heads; run mPLUG-2 with all of them")

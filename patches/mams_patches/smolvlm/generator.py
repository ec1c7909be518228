"""SmolVLM's language model as a module of MAMS: the published weights, and an adapter of its own if it is trained."""

import copy
from typing import Any

from torch import nn

_ADAPTER = ".lora_"


class Generator(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.language: Any = model.model.text_model
        self.head: Any = model.lm_head


def add_adapter(module: nn.Module, rank: int, alpha: float) -> None:
    """LoRA on each linear layer inside `module`, whose own weights are frozen and left out of its `state_dict`."""
    import peft  # It takes seconds to import, and captioning without a run needs none of it.

    layers = [name for name, part in module.named_modules() if isinstance(part, nn.Linear) and name != "head"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers), module)
    module.register_state_dict_post_hook(_keep_only_the_adapter)
    module.register_load_state_dict_pre_hook(_keep_the_frozen_weights)


def copy_sharing_frozen(generator: Generator) -> Generator:
    return copy.deepcopy(generator, {id(each): each for each in generator.parameters() if not each.requires_grad})


def _keep_only_the_adapter(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name in [name for name in state if name.startswith(prefix) and _ADAPTER not in name]:
        del state[name]


def _keep_the_frozen_weights(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    named = module.named_parameters(remove_duplicate=False)
    state.update({prefix + name: weight for name, weight in named if _ADAPTER not in name})

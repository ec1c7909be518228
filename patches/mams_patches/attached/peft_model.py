"""MAMS inside a `PeftModel`. A small module is an adapter of its own on the large one's frozen weights."""

import os
from pathlib import Path
from typing import Any

from mams_patches.attached.folder import CONFIG_FILE, hiding_mams, restore, save_with_mams
from mams_patches.attached.parts import is_peft, mix_in, shared_names, stop_sharing, unwrapped
from mams_patches.errors import UserError
from mams_patches.models.captioner import mams_of

_ONE_ADAPTER = "MAMS works with one PEFT adapter that changes layers, such as LoRA, and not with prompts"


def join_peft(model: Any) -> None:
    """If `model` is a `PeftModel`, make it save and load MAMS."""
    if is_peft(model):
        if len(model.peft_config) > 1 or model.active_peft_config.is_prompt_learning:
            raise UserError(_ONE_ADAPTER)
        mix_in(model, PeftWithMams)


class PeftWithMams:
    """Goes before the `PeftModel`'s own class. It changes nothing while the model inside has no MAMS."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        if mams_of(unwrapped(self)) is None:
            _plain(self).save_pretrained(save_directory, *args, **options)
        else:
            save_with_mams(self, _plain(self).save_pretrained, Path(save_directory), *args, **options)

    def load_adapter(self: Any, model_id: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
        if (mams := mams_of(unwrapped(self))) is None or not (Path(model_id) / CONFIG_FILE).is_file():
            # Under release 0.1, PEFT stored the small modules' adapters in its own file.
            return _plain(self).load_adapter(model_id, *args, **options)
        with hiding_mams(self):
            report = _plain(self).load_adapter(model_id, *args, **options)
        restore(self, Path(model_id))
        mams.train(self.training)
        return report

    def add_adapter(self, *args: Any, **options: Any) -> None:
        if mams_of(unwrapped(self)) is not None:
            raise UserError(_ONE_ADAPTER)
        _plain(self).add_adapter(*args, **options)

    def merge_adapter(self, *args: Any, **options: Any) -> Any:
        return _change_base_weights(self, "merge_adapter", *args, **options)

    def merge_and_unload(self, *args: Any, **options: Any) -> Any:
        return _change_base_weights(self, "merge_and_unload", *args, **options)

    def unload(self) -> Any:
        return _change_base_weights(self, "unload")


def _plain(model: Any) -> Any:
    return super(PeftWithMams, model)


def _change_base_weights(model: Any, method: str, *args: Any, **options: Any) -> Any:
    """Each module gets weights of its own first, or all their adapters would be merged into the same ones."""
    if (mams := mams_of(unwrapped(model))) is not None:
        stop_sharing(mams, shared_names(mams))
    result = getattr(model.base_model, method)(*args, **options)
    if mams is not None:
        unwrapped(model).find_mams_parts()
    return result

"""MAMS inside a `PeftModel`. A small module is an adapter of its own on the large one's frozen weights."""

import os
from pathlib import Path
from typing import Any

from mams_patches.attached.folder import CONFIG_FILE, hiding_mams, restore, save_with_mams
from mams_patches.attached.parts import require_mams, shared_names, stop_sharing, unwrapped
from mams_patches.errors import UserError

ORDER = "call get_peft_model on a model without MAMS, and then attach: attach(get_peft_model(model, ...))"


class PeftWithMams:
    """Goes before the `PeftModel`'s own class."""

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        plain: Any = super()
        save_with_mams(self, plain.save_pretrained, Path(save_directory), *args, **options)

    def load_adapter(self: Any, model_id: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
        plain: Any = super()
        if not (Path(model_id) / CONFIG_FILE).is_file():
            raise UserError(f"{model_id} is no folder with MAMS; load that adapter first, and then attach")
        with hiding_mams(self):
            report = plain.load_adapter(model_id, *args, **options)
        restore(self, Path(model_id))
        require_mams(self).train(self.training)
        return report

    def add_adapter(self, *args: Any, **options: Any) -> None:
        raise UserError("a model with MAMS holds one PEFT adapter; use another model for a second one")

    def merge_adapter(self, *args: Any, **options: Any) -> Any:
        return _change_base_weights(self, "merge_adapter", *args, **options)

    def merge_and_unload(self, *args: Any, **options: Any) -> Any:
        return _change_base_weights(self, "merge_and_unload", *args, **options)

    def unload(self) -> Any:
        return _change_base_weights(self, "unload")


def _change_base_weights(model: Any, method: str, *args: Any, **options: Any) -> Any:
    """Each module gets weights of its own first, or all their adapters would be merged into the same ones."""
    mams = require_mams(model)
    stop_sharing(mams, shared_names(mams))
    result = getattr(model.base_model, method)(*args, **options)
    mams.adapter.large = type(mams.adapter.large)(unwrapped(model))  # PEFT may have replaced one of its parts.
    return result

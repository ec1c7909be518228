"""Building the model with upstream's own functions, which load leniently, and accounting for every tensor."""

import importlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mams_core import Mams
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.weights import account_for, read_weights, restore_mams
from mams_patches.swinbert.compat import Overridden
from mams_patches.swinbert.options import NO_WEIGHTS, in_checkout
from mams_patches.swinbert.settings import STAGES
from mams_patches.upstream.script import Original

log = logging.getLogger(__name__)
VIDEO_SWIN_HOME = "https://github.com/SwinTransformer/Video-Swin-Transformer"
_IMAGE_SWIN_HOME = "https://github.com/microsoft/Swin-Transformer"
_REBUILT = ("*.relative_position_index",)
_CLASSIFIERS = ("cls_head.*", "head.*")
_NOT_IN_BERT = ("bert.img_embedding.", "cls_img_feat.", "cls.predictions.decoder.")
MASK = "learn_vid_att.weight"


@contextmanager
def building_swin(args: Any, checkout: Path) -> Iterator[None]:
    """For `get_swin_model` and `reload_pretrained_swin`. Evaluation replaces every weight, so it reads no file."""
    module = importlib.import_module("src.modeling.load_swin")
    given = args.get("mams_swin_weights")
    wanted = args.do_train and given != NO_WEIGHTS
    source = Path()

    def find(usual: str, home: str) -> Path:
        nonlocal source
        if not (source := Path(given) if given else in_checkout(usual, checkout)).is_file():
            raise UserError(
                f"{source} is missing; download it from {home}, or pass --mams-swin-weights PATH or {NO_WEIGHTS}"
            )
        return source

    def load(usual: str, map_location: str) -> dict[str, Any]:
        if not wanted:
            return {"state_dict": None}
        if "state_dict" not in (stored := read_weights(find(usual, VIDEO_SWIN_HOME))):
            raise UserError(f"{source} is not a Video Swin checkpoint; those are at {VIDEO_SWIN_HOME}")
        return stored

    def load_state_dict(original: Original, swin: nn.Module, state: Any, strict: bool) -> Any:
        if state is None:
            return [], []
        account_for(swin, state, source, may_lack=_REBUILT, may_add=_CLASSIFIERS)
        return original(swin, state, strict=strict)

    def backbone(original: Original, *, pretrained: str | None, **usual: Any) -> Any:
        image_weights = str(find(pretrained, _IMAGE_SWIN_HOME)) if pretrained and wanted else None
        return original(pretrained=image_weights, **_resized(usual, args))

    def read_config(original: Original, path: str) -> Any:
        if not (found := in_checkout(path, checkout)).is_file():
            raise UserError(f"upstream has no {path}; change --vidswin_size or --kinetics")
        return original(str(found))

    with Hooks() as hooks:
        hooks.replace(module, "torch", Overridden(torch, load=load))
        hooks.wrap(module.Config, "fromfile", read_config)
        for kind in (module.myVideoSwin, module.SwinTransformer3D):
            hooks.wrap(kind, "load_state_dict", load_state_dict)
        hooks.wrap(module, "SwinTransformer3D", backbone)
        yield


def _resized(usual: dict[str, Any], args: Any) -> dict[str, Any]:
    names = {"embed_dim": "swin_width", "depths": "swin_depths", "window_size": "swin_window"}
    names["drop_path_rate"] = "drop_path"
    shape = usual | {theirs: args[f"mams_{ours}"] for theirs, ours in names.items() if f"mams_{ours}" in args}
    width, heads = shape["embed_dim"], args.get("mams_swin_heads", usual["num_heads"][0])
    if min(width, heads, *shape["depths"], *shape["window_size"]) < 1 or width % heads:
        raise UserError(f"Video Swin's sizes must be above 0, and its width ({width}) a multiple of its {heads} heads")
    if "mams_swin_heads" in args:
        shape["num_heads"] = [heads * 2**stage for stage in range(STAGES)]
    return shape | {"window_size": tuple(shape["window_size"])}


@contextmanager
def building_bert(args: Any) -> Iterator[None]:
    """For `get_bert_model`, which reads BERT's weights only under --load_partial_weights."""

    def from_pretrained(original: Original, folder: str, *, from_tf: bool, config: Any) -> Any:
        if not args.do_train:
            return kind(config)
        if not Path(folder, "pytorch_model.bin").is_file():
            raise UserError(f"{folder} has no pytorch_model.bin; add BERT's, or leave out --load_partial_weights")
        try:
            model, report = original(folder, from_tf=from_tf, config=config, output_loading_info=True)
        except RuntimeError as error:
            raise UserError(f"{folder} does not fit the model: {str(error).splitlines()[-1].strip()}") from None
        log.info("%s: %d missing, %d unexpected", folder, len(report["missing_keys"]), len(report["unexpected_keys"]))
        if missing := [name for name in report["missing_keys"] if not name.startswith(_NOT_IN_BERT)]:
            raise UserError(f"{folder} lacks {len(missing)} of BERT's tensors, such as {missing[0]}; use whole weights")
        return model

    def read_config(original: Original, *place: str, **settings: Any) -> Any:
        if "mams_attention_dropout" in args:
            settings["attention_probs_dropout_prob"] = args.mams_attention_dropout
        return original(*place, **settings)

    module = importlib.import_module("src.modeling.load_bert")
    kind = module.BertForImageCaptioning
    with Hooks() as hooks:
        hooks.wrap(module.BertConfig, "from_pretrained", read_config)
        hooks.wrap(kind, "from_pretrained", from_pretrained)
        yield


class CheckpointWatch(Hooks):
    """Watches a script load a SwinBERT checkpoint. It is in place from when `model` is built until `finish`."""

    def __init__(self, script: dict[str, Any], model: Any, args: Any) -> None:
        super().__init__()
        self.model, self.args = model, args
        self.source: Path | None = None
        self.state: dict[str, Tensor] = {}
        self.loaded = self.loaded_whole = False
        self.replace(script, "torch", Overridden(torch, load=self._read))
        self.wrap(model, "load_state_dict", self._load_state_dict)
        if args.get("mams_mend_transfer"):
            self.replace(model, "bilinear_init_attn_mask", self._interpolate_mask)

    def finish(self, attach: Callable[[], Mams | None]) -> None:
        """`attach` adds MAMS, whose small modules start as copies of the large one that is now loaded."""
        self.close()
        state, self.state = self.state, {}
        mams = attach()
        if self.loaded_whole:
            restore_mams(mams, state, self.source, from_baseline=self.args.do_train or self.args.mams_from_baseline)
        elif self.source is not None and not self.loaded:
            log.warning("warning: only the mask of %s is used; --transfer_method 0 loads the rest", self.source)

    def _read(self, path: str, map_location: object) -> dict[str, Tensor]:
        self.source = Path(path)
        # A run links its safetensors under upstream's file name.
        self.state = read_weights(self.source.resolve())
        if self.args.do_train and self.model.learn_mask_enabled and MASK not in self.state:
            log.info("%s has no learnable mask, so that starts at random", self.source)
            self.state[MASK] = self.model.get_parameter(MASK).detach().clone()
        return self.state

    def _load_state_dict(self, original: Callable[..., Any], state: dict[str, Tensor], strict: bool) -> Any:
        self.loaded, self.loaded_whole = True, state is self.state
        may_add = [MASK] if self.args.do_train else []
        if self.loaded_whole:
            account_for(self.model, state, self.source, may_add=may_add, mams_apart=True)
        elif self.args.get("mams_mend_transfer"):
            state = {name: tensor for name, tensor in self.state.items() if name != MASK}
            account_for(self.model, state, self.source, may_lack=[MASK], may_add=may_add, mams_apart=True)
        else:
            log.warning(
                "warning: across frame counts upstream loads %d of the %d tensors of %s; pass --mams-mend-transfer",
                *(len(state), len(self.state), self.source),
            )
        return original(state, strict=strict)

    @torch.no_grad()
    def _interpolate_mask(self, trained: Tensor) -> None:
        square = trained.float().view(1, 1, math.isqrt(len(trained)), -1)
        resized = nn.functional.interpolate(square, size=self.model.max_img_seq_length, mode="bilinear")
        self.model.get_parameter(MASK).copy_(resized.view(-1, 1))

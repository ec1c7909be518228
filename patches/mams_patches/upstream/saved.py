"""A checkpoint that an upstream script saved, and the settings that can be found for it.

A patched script leaves a sidecar beside each checkpoint, with what its tensors do not tell.
"""

import argparse
import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from mams_core import MamsConfig
from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json, write_text
from mams_patches.models.hub import read_model_json
from mams_patches.models.text import BERT, BERT_WORDS, FROM_CAPTIONS, write_tokens, write_vocabulary
from mams_patches.models.weights import MAMS_PREFIX, mams_part, read_weights
from mams_patches.training.settings import DENSE_COVERAGE, TrainSettings
from mams_patches.upstream import flags

log = logging.getLogger(__name__)
FORMAT = 1
_KINDS: dict[str, Any] = {"mams": dict | None, "arguments": dict, "configs": dict, "vocabulary": list}
_OF_TRAINING = TrainSettings.model_fields.keys() - {"frames", "eval_batch_size", "workers"}
_BERT_HEADS = {768: 12, 1024: 16}
_OVERRIDES = "overrides.json"
_LAYER = re.compile(r"(.+\.(?:layer|blocks|resblocks))\.(\d+)\.")


def sidecar_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.mams.json")


def write_sidecar(
    checkpoint: Path,
    config: MamsConfig | None,
    arguments: Mapping[str, Any],
    configs: Mapping[str, Mapping[str, Any]],
    vocabulary: Mapping[str, int],
) -> None:
    """`arguments` are the script's, and `configs` those of the model's transformers, by name."""
    tokens = {index: token for token, index in vocabulary.items()}
    record = {
        "format": FORMAT,
        "mams": config and asdict(config),
        "arguments": dict(arguments),
        "configs": configs,
        # A token that a vocab.txt lists twice leaves a gap.
        "vocabulary": [tokens.get(index, "[UNK]") for index in range(max(tokens) + 1)],
    }
    write_text(sidecar_of(checkpoint), json.dumps(record, indent=2, default=str) + "\n")


def read_sidecar(checkpoint: Path) -> dict[str, Any]:
    """Empty if there is none."""
    if not (path := sidecar_of(checkpoint)).is_file():
        return {}
    record = read_record(path, FORMAT)
    for key in (key for key, kind in _KINDS.items() if key not in record or not isinstance(record[key], kind)):
        raise UserError(f"{path} is damaged: it has no valid {key!r}; restore it, or delete it")
    return record


class SavedModel:
    """Collects `settings`. The tensors come first, then the caller's, then the script's files, then assumptions."""

    def __init__(self, path: Path, given: Mapping[str, Any]) -> None:
        for name in sorted(given.keys() & _OF_TRAINING):
            raise UserError(f"{name} is a setting of training, and does nothing to {path}; leave it out")
        self.path, self.stored, self.sidecar = path, read_weights(path), read_sidecar(path)
        nested: Any = self.stored.get("model", self.stored.get("module"))
        self.tensors: dict[str, torch.Tensor] = nested if isinstance(nested, dict) else self.stored
        self.settings = dict(given)
        self.arguments: dict[str, Any] = self.sidecar.get("arguments", {})
        """The training script's. Without a sidecar, a backbone fills them in from upstream's own files."""
        self._assumed: dict[str, Any] = {}
        self._depths: dict[str, int] = {}
        for found in filter(None, map(_LAYER.match, map(str, self.tensors))):
            self._depths[found[1]] = max(self._depths.get(found[1], 0), int(found[2]) + 1)

    def shape(self, name: str) -> torch.Size:
        if name not in self.tensors:
            raise UserError(f"{self.path} has no {name}, so it cannot caption; give a checkpoint trained to caption")
        return self.tensors[name].shape

    def depth(self, stack: str) -> int:
        return self._depths.get(stack, 0)

    def config(self, name: str, places: Iterable[Path]) -> dict[str, Any]:
        """One transformer's configuration: the sidecar's, or that of the first of `places` which is there."""
        if self.sidecar:
            return dict(self.sidecar["configs"].get(name, {}))
        return next((read_model_json(place) for place in places if place.is_file()), {})

    def fix(self, **shaped: Any) -> None:
        """Settings that the tensors decide."""
        for name, value in shaped.items():
            given = self.settings.get(name, value)
            if (tuple(given) if isinstance(given, list) else given) != value:
                raise UserError(f"the tensors of {self.path} have {name}={value}, not {given}; leave out --set {name}")
        self.settings |= shaped

    def take(self, **recorded: Any) -> None:
        """Settings from the script's files. None is one that they do not give."""
        self.settings = {name: value for name, value in recorded.items() if value is not None} | self.settings

    def assume(self, **usual: Any) -> None:
        """Upstream's usual values, for settings that are still unknown."""
        self._assumed |= {name: value for name, value in usual.items() if name not in self.settings}
        self.take(**usual)

    def require(self, *names: str) -> None:
        if missing := [name for name in names if self.settings.get(name) is None]:
            raise UserError(
                f"neither {self.path} nor the files beside it give its {' or '.join(missing)}; "
                f"add {' '.join(f'--set {name}=VALUE' for name in missing)}, as it was trained"
            )

    def find_heads(self, recorded: int | None) -> None:
        """No shape gives them away. At the widths of the published BERTs, they are taken to be theirs."""
        self.take(heads=recorded)
        if self.settings["width"] in _BERT_HEADS:
            self.assume(heads=_BERT_HEADS[self.settings["width"]])

    def find_frames(self, recorded: int | None) -> None:
        counts = self.tensors.get(f"{MAMS_PREFIX}_extra_state")
        self.take(frames=recorded or (None if counts is None else int(counts[1])))

    def write_vocabulary(self, target: Path, words: int, places: Iterable[Path]) -> None:
        """`places` are the folders that may hold the vocab.txt of this model's `words` tokens."""
        if self.sidecar and "vocabulary" not in self.settings:
            write_tokens(target, self.sidecar["vocabulary"])
        else:
            self.take(vocabulary=next((str(place) for place in places if (place / "vocab.txt").is_file()), None))
            if words == BERT_WORDS:
                self.assume(vocabulary=BERT)
            self.require("vocabulary")
            source = str(self.settings["vocabulary"])
            if source == FROM_CAPTIONS or write_vocabulary(target, source, (), 0) != words:
                raise UserError(
                    f"{source} has no vocabulary of the {words} tokens of {self.path}; --set vocabulary=DIR"
                )
        self.settings["vocabulary"] = str(target.parent)

    def method(self) -> tuple[str, MamsConfig | None]:
        """Call it last. It takes MAMS's fields out of `settings`, and warns of all that was assumed."""
        name, config = "baseline", None
        if state := mams_part(self.tensors):
            name, config = self._recorded_method() or self._inferred_method(state)
        given = {key: self.settings.pop(key) for key in flags.METHOD_FIELDS if key in self.settings}
        if given and config is None:
            raise UserError(f"{next(iter(given))} is a setting of MAMS, and {self.path} was trained without it")
        if self._assumed:
            assumed = ", ".join(f"{key}={value}" for key, value in self._assumed.items())
            log.warning("warning: nothing records these for %s, and --set changes them: %s", self.path, assumed)
        return name, config and config.updated(**given)

    def _recorded_method(self) -> tuple[str, MamsConfig | None] | None:
        if (name := self.arguments.get("mams_method") or "baseline") == "baseline":
            return None
        if stored := self.sidecar.get("mams"):
            return name, MamsConfig().updated(**stored)
        return name, flags.config_from(argparse.Namespace(**self.arguments))

    def _inferred_method(self, state: Mapping[str, torch.Tensor]) -> tuple[str, MamsConfig]:
        """`mams-adaptive` differs from `mams` only in training, so it passes for that."""
        small_frames = self.tensors[f"{MAMS_PREFIX}_extra_state"].long().tolist()[2:] if "_extra_state" in state else []
        is_learned, copied = (any(name.startswith(part) for name in state) for part in ("routers.", "small."))
        self.fix(share_weights=not copied, small_layers=self._small_layers())
        self.take(small_frames=small_frames)
        if not is_learned and self.settings.get("router") == "glance":
            self.assume(coverage=DENSE_COVERAGE, glance_selection=MamsConfig.glance_selection)
            return "mams-glance", MamsConfig.for_method("mams-glance")
        config = MamsConfig.for_method(name := "mams-learned" if is_learned else "mams")
        if is_learned:
            self.fix(learn_from="glance" if "routers.0.slot.weight" in state else "attention")
        if not is_learned and self.settings.get("epsilon", "auto") == "auto":
            # Only training by share keeps the margins that it saw last.
            if self.shape(f"{MAMS_PREFIX}recent._extra_state")[0]:
                self.assume(small_share=config.small_share)
            elif not copied and "router" not in self.settings:
                raise UserError(
                    f"neither {self.path} nor the files beside it give its method; "
                    "add --set router=glance for mams-glance, or else --set epsilon=VALUE, as it was trained"
                )
            elif not self.settings.keys() & {"module", "inference_share"}:
                self.require("epsilon")
        self.assume(inference_selection=config.inference_selection)
        return name, config

    def _small_layers(self) -> int | None:
        prefix = f"{MAMS_PREFIX}small.0."
        small = {name.removeprefix(prefix): depth for name, depth in self._depths.items() if name.startswith(prefix)}
        cut = (depth for name, depth in small.items() for other, whole in self._depths.items()
               if other.endswith(name) and whole > depth)  # fmt: skip
        return next(cut, None)


def write_overrides(assets: Path, overrides: Mapping[str, Any]) -> None:
    """Keep those choices of a script's training that a run has no setting for."""
    write_json(assets / _OVERRIDES, overrides)


def read_overrides(assets: Path) -> dict[str, Any]:
    """A run has none."""
    return read_model_json(assets / _OVERRIDES) if (assets / _OVERRIDES).is_file() else {}

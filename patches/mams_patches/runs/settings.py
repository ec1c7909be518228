"""The settings that every backbone has. A backbone's own class adds to them; `MamsConfig` holds the method's."""

import difflib
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError

CALIBRATION_CLIPS = 256


class EngineSettings(BaseModel):
    """How a training step is computed and shared between ranks."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    engine: Literal["torch", "deepspeed", "fairscale", "apex"] = "torch"
    zero_stage: Literal[0, 1, 2] = 1
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"

    @classmethod
    def parse(cls, values: Mapping[str, Any], other_names: tuple[str, ...] = ()) -> Self:
        """Build the settings, or raise a `UserError` that names the first bad one."""
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
        if not first["loc"]:
            raise UserError(first["msg"].removeprefix("Value error, "))
        name = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, [*cls.model_fields, *other_names], 1)
            raise UserError(f"unknown setting {name!r}; " + (f"did you mean {close[0]}?" if close else _SEE_DOCS))
        raise UserError(f"{name}={first['input']!r} is refused: {first['msg'][0].lower()}{first['msg'][1:]}")


class TrainSettings(EngineSettings):
    dataset: Literal["msvd", "msrvtt", "youcook2"] | None = None
    frames: PositiveInt
    batch_size: PositiveInt
    micro_batch: PositiveInt
    eval_batch_size: PositiveInt
    learning_rate: PositiveFloat
    epochs: PositiveInt
    steps: PositiveInt | None = None
    from_scratch: bool = False
    nproc: PositiveInt = 1
    workers: NonNegativeInt = 0
    seed_samples: bool = True
    save_every: PositiveInt | None = None
    checkpoint: Literal["last", "best"] = "last"
    best_metric: Literal["bleu4", "rouge_l", "cider"] = "cider"
    calibration_clips: PositiveInt = CALIBRATION_CLIPS
    skip_bad: bool = False
    cache_frames: bool = False

    sample_unit: ClassVar[str] = "captions"

    def samples(self, clips: Sequence[Clip]) -> int:
        """How many make an epoch. A sample is one caption of one clip."""
        return sum(len(clip.captions) for clip in clips)

    @property
    def accumulation(self) -> int:
        """The fewest equal micro-batches, of at most `micro_batch` a rank, that make up the global batch."""
        per_rank, rest = divmod(self.batch_size, self.nproc)
        if rest:
            raise UserError(f"batch_size={self.batch_size} cannot be shared equally by {self.nproc} ranks; change one")
        return next(n for n in range(1, per_rank + 1) if per_rank % n == 0 and per_rank // n <= self.micro_batch)


_SEE_DOCS = "docs/configuration.md lists them"


def parse_value(text: str) -> Any:
    """A setting as typed: a number, true, false, none, a list such as 4,8, or else text."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    try:
        listed = json.loads(text if text.startswith("[") else f"[{text}]")
    except ValueError:
        return text
    return listed if text else text

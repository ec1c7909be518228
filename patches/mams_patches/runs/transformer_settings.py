"""The settings that backbones with a BERT-like generator share."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from mams_patches.runs.settings import TrainSettings

DENSE_COVERAGE = 0.97
"""For `mams-glance` on 16 frames or more. They are so alike that the usual default sends nearly every video small."""


def dense_recipe(method: str) -> dict[str, float]:
    return {"coverage": DENSE_COVERAGE} if method == "mams-glance" else {}


class TransformerSettings(TrainSettings):
    width: PositiveInt
    heads: PositiveInt
    dropout: float = Field(default=0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _each_head_gets_an_equal_share(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        return self

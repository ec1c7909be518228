"""The MAMS method, for any captioner that has an `Adapter`. The names below are the public API."""

from mams_core.adapter import Adapter, Batch, CaptionLoss, Probe, copy_with_ties, without_dropout
from mams_core.config import METHODS, ConfigError, MamsConfig
from mams_core.glance import Glance
from mams_core.mams import Generated, Losses, Mams
from mams_core.planning import plan
from mams_core.routing import Route
from mams_core.significance import attention_rows

__all__ = [
    "METHODS",
    "Adapter",
    "Batch",
    "CaptionLoss",
    "ConfigError",
    "Generated",
    "Glance",
    "Losses",
    "Mams",
    "MamsConfig",
    "Probe",
    "Route",
    "attention_rows",
    "copy_with_ties",
    "plan",
    "without_dropout",
]

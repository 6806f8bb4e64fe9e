"""What every back end computes, a file for each thing. Nothing here knows a framework's name."""

from .adam import AdamSpec
from .arithmetic import FLOAT_DTYPES, HALF_DTYPES, working_dtype
from .backend import Backend
from .cross_entropy import ExtraGradient, LossInputs, LossOutputs, LossSpec, row_shape
from .divergence import DivergenceOutputs, DivergenceRow, DivergenceSpec, LogitTransform, Mixture
from .muon import DescentSpec, MomentumSpec
from .roles import (
    ARRAY_ROLES,
    COLUMN,
    ELEMENT_ROLES,
    LABELS,
    MOMENTS,
    ROLES,
    WEIGHT_ROLES,
    UpdateDtypes,
    UpdateEntry,
    UpdateTensors,
    record_of,
)
from .storage import (
    BLOCK,
    FIRST_TOP,
    LEAST_FIRST_SCALE,
    QUIET_NAN,
    SECOND_TOP,
    Sums,
    Tracking,
    UpdateBatch,
    scales_shape,
)

__all__ = [
    "ARRAY_ROLES",
    "BLOCK",
    "COLUMN",
    "ELEMENT_ROLES",
    "FIRST_TOP",
    "FLOAT_DTYPES",
    "HALF_DTYPES",
    "LABELS",
    "LEAST_FIRST_SCALE",
    "MOMENTS",
    "QUIET_NAN",
    "ROLES",
    "SECOND_TOP",
    "WEIGHT_ROLES",
    "AdamSpec",
    "Backend",
    "DescentSpec",
    "DivergenceOutputs",
    "DivergenceRow",
    "DivergenceSpec",
    "ExtraGradient",
    "LogitTransform",
    "LossInputs",
    "LossOutputs",
    "LossSpec",
    "Mixture",
    "MomentumSpec",
    "Sums",
    "Tracking",
    "UpdateBatch",
    "UpdateDtypes",
    "UpdateEntry",
    "UpdateTensors",
    "record_of",
    "row_shape",
    "scales_shape",
    "working_dtype",
]

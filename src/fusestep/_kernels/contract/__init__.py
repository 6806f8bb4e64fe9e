"""What every back end computes, a file for each thing. Nothing here knows a framework's name."""

from .adam import AdamSpec
from .arithmetic import FLOAT_DTYPES, HALF_DTYPES, working_dtype
from .backend import Backend
from .cross_entropy import ExtraGradient, LossInputs, LossOutputs, LossSpec, row_shape
from .divergence import DivergenceOutputs, DivergenceRow, DivergenceSpec, LogitTransform, Mixture
from .muon import DescentSpec, MomentumSpec
from .storage import (
    BLOCK,
    FIRST_TOP,
    LEAST_FIRST_SCALE,
    MOMENTS,
    QUIET_NAN,
    SECOND_TOP,
    UpdateBatch,
    UpdateDtypes,
    UpdateEntry,
    UpdateTensors,
    scales_shape,
)

__all__ = [
    "BLOCK",
    "FIRST_TOP",
    "FLOAT_DTYPES",
    "HALF_DTYPES",
    "LEAST_FIRST_SCALE",
    "MOMENTS",
    "QUIET_NAN",
    "SECOND_TOP",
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
    "UpdateBatch",
    "UpdateDtypes",
    "UpdateEntry",
    "UpdateTensors",
    "row_shape",
    "scales_shape",
    "working_dtype",
]

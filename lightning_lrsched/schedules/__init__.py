"""Curves for a rate, a momentum or a weight decay: small immutable objects with no torch in them."""

from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.compose import Chain, Repeat
from lightning_lrsched.schedules.cycles import CosineRestarts, OneCycle, Trapezoid, Triangular
from lightning_lrsched.schedules.shapes import (
    Constant,
    Cosine,
    Exponential,
    ExponentialGrowth,
    Function,
    HalfCosine,
    InverseSqrt,
    Linear,
    Milestones,
    Piecewise,
    Polynomial,
    StepDecay,
    WarmupStableDecay,
)

__all__ = [
    "Chain",
    "Constant",
    "Cosine",
    "CosineRestarts",
    "Exponential",
    "ExponentialGrowth",
    "Function",
    "HalfCosine",
    "InverseSqrt",
    "Linear",
    "Milestones",
    "OneCycle",
    "Piecewise",
    "Polynomial",
    "Repeat",
    "Schedule",
    "Span",
    "StepDecay",
    "Trapezoid",
    "Triangular",
    "WarmupStableDecay",
]

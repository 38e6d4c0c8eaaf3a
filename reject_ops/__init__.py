"""Fused PyTorch losses for classifiers that may refuse to answer."""

from ._core.decision import Decision
from ._core.labels import WeightedLabels
from ._core.objective import FromLogProb
from ._core.statistics import RowStatistics
from .calibration import fit_offset, fit_temperature
from .decisions import Deferral, chow, predict, predict_deferral, predict_proba
from .functional import defer_loss, reject_loss, row_statistics
from .head import RejectHead
from .linear import linear_defer_loss, linear_predict, linear_reject_loss, linear_row_statistics
from .metrics import (
    ClassReport,
    Report,
    RiskCoverage,
    accepted_error,
    class_coverage,
    class_report,
    error_auroc,
    reject_rate,
    report,
    risk_coverage,
    zero_one_c_risk,
)
from .modules import RejectLoss
from .rejector import CorrectnessRejector, Rejector
from .schedule import ramp

__version__ = "0.1.0"

__all__ = [
    "ClassReport",
    "CorrectnessRejector",
    "Decision",
    "Deferral",
    "FromLogProb",
    "RejectHead",
    "RejectLoss",
    "Rejector",
    "Report",
    "RiskCoverage",
    "RowStatistics",
    "WeightedLabels",
    "accepted_error",
    "chow",
    "class_coverage",
    "class_report",
    "defer_loss",
    "error_auroc",
    "fit_offset",
    "fit_temperature",
    "linear_defer_loss",
    "linear_predict",
    "linear_reject_loss",
    "linear_row_statistics",
    "predict",
    "predict_deferral",
    "predict_proba",
    "ramp",
    "reject_loss",
    "reject_rate",
    "report",
    "risk_coverage",
    "row_statistics",
    "zero_one_c_risk",
]

"""Fused PyTorch losses for classifiers that may refuse to answer."""

from ._objective import FromLogProb
from ._statistics import RowStatistics
from .decisions import Decision, Deferral, chow, predict, predict_deferral, predict_proba
from .functional import defer_loss, reject_loss, row_statistics
from .linear import linear_predict, linear_reject_loss
from .modules import RejectLoss

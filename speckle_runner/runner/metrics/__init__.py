"""Quality metrics: against a ground truth, without one, and of the uncertainty intervals."""

from speckle_runner.runner.metrics.full_reference import compute_psnr, compute_scores
from speckle_runner.runner.metrics.intervals import IntervalSummary
from speckle_runner.runner.metrics.no_reference import NoReferenceMetrics

__all__ = ["IntervalSummary", "NoReferenceMetrics", "compute_psnr", "compute_scores"]

"""The page that `evaluate --report` writes: one HTML file, with no script and nothing to fetch."""

from conformal_torch.evaluation.report.page import write_report

__all__ = ["write_report"]

"""The earlier name of the table of a model's checks."""

from samebits._core.suites.model_checks import MODEL_CHECKS as CHECKS

__all__ = ["CHECKS"]

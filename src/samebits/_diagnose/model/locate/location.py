"""The earlier place of `Location`."""

from samebits._report.model.location import Location

__all__ = ["Location"]

"""The one path from a case to its record."""

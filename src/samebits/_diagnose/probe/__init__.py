"""This package is the client behind `samebits probe`. docs/reference/probe.md gives its method."""

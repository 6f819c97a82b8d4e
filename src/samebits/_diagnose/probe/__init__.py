"""The live client behind `samebits probe`. docs/reference/probe.md gives its method."""

"""The live client behind `samebits probe`. docs/reference/cli.md gives its method."""

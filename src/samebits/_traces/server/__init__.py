"""The live client behind `samebits probe`. docs/server.md gives its method."""

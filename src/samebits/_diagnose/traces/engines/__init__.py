"""This package has a reader for each engine's replies, whole or streamed."""

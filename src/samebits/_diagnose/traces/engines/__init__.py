"""A file for each engine: the shape of its replies, and how its streams join."""

"""The shape of each engine's replies, and how its streams join."""

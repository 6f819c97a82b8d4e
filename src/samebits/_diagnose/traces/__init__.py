"""This package reads what engines produce. Only .pt and .safetensors files need torch."""

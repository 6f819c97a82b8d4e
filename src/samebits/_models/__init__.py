"""Measuring real transformers models. Only `prompts` and `checks` import no torch."""

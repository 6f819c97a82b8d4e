"""A transformers model: loading it, its prompts, the ways to feed it, and module hooks."""

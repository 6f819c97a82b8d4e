"""The checks of `samebits model`."""

# name: what is compared with plain cached greedy decoding
MODEL_CHECKS = {
    "cache": "one pass with no cache",
    "chunk": "a chunked prefill",
    "batch": "a left-padded batch",
    "chain": "a chain of drafts verified at once",
    "tree": "a tree of drafts verified at once",
    "ngram": "prompt lookup",
    "draft": "the model as its own draft",
    "backend": "the other attention backend",
}

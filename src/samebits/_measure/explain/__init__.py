"""Which batch sizes share their bits, and in what order a matmul adds at each. See docs/explain.md.

`driver` and `ranges` run in the command's process, without torch. The rest runs beside the kernel.
"""

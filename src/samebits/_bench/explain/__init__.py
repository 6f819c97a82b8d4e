"""Finds which batch sizes share their bits, and in what order a matmul adds at each.

`driver` and `ranges` run in the command's process, without torch. The rest runs beside the kernel.
"""

"""function: any function of example arguments, some of which have a batch axis."""

from samebits._bench.ops.function.op import FunctionOp

__all__ = ["FunctionOp"]

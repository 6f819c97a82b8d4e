"""The Triton kernels of vLLM, SGLang, Liger and fla. docs/reference/engines.md lists the calls."""

from samebits._bench.adapters.engines import sglang, training, vllm

KERNELS = [*vllm.KERNELS, *sglang.KERNELS, *training.KERNELS]

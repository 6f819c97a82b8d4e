"""With this folder on PYTHONPATH, every Python process, workers too, has a stand-in CUDA device.

torch's ops run on the CPU and Triton's kernels in the emulator. It shows that the code for a GPU
runs, and says nothing of its speed or of the bits of torch's own kernels.
"""

import stand_in_runtime
import stand_in_triton
from stand_in_tensors import DeviceTensor

from samebits._bench.harness import timing
from samebits._core import busy
from samebits._invariant import attention
from samebits_kernels import _gpu_timer

attention.PLAIN.add(DeviceTensor)
timing._CEILING_SIZES["cuda"] = 2**10, 32  # a GPU's sizes would take minutes
timing._GRAPH_BELOW = float("inf")
_gpu_timer._FLUSH_BYTES = 2**10
busy.Watch.read = lambda _: (0.0, False)  # or a busy machine would discard every timing
stand_in_runtime.install()
stand_in_triton.install()

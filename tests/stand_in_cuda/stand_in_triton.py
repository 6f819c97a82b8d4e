"""Triton on the stand-in device: kernels are compiled for an H100, and the emulator runs them."""

import torch
from stand_in_tensors import GPU, context

from samebits._bench.emulator.driver import Driver, driving


class StandInDriver(Driver):
    def get_active_torch_device(self):
        return GPU

    def launch(self, grid, ptx, metadata, types, values):
        for value in values:
            tensor = getattr(value, "base", value)  # of a tensor descriptor
            if isinstance(tensor, torch.Tensor) and not tensor.is_cuda:
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

        def run():
            try:
                Driver.launch(self, grid, ptx, metadata, types, values)
            except IndexError:  # as on a GPU, an illegal access shows only at the next wait
                context.faulted = True

        context.enqueue(run)


_DRIVING = driving(StandInDriver("h100"))


def install():
    _DRIVING.__enter__()  # for as long as this process lasts

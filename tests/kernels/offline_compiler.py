"""Compiles, for a GPU that is not there, the kernels that a call would have launched."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from samebits_kernels.triton import _device

# The most that one program may ask for, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


class _AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return -self.capability  # Triton keeps a cache for each device, and the emulator has +90

    def get_active_torch_device(self):
        return None

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(capability):
    """Yields a list, to which each launch adds its compiled kernel instead of running.

    The launchers and Triton's specialisation on the arguments are the real ones.
    """
    compiled = []
    run = JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled.append(run(kernel, *args, grid=grid, warmup=True, **options))

    device = _device.Device(f"absent sm_{capability}", capability, processors=132)
    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(capability)),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(_device, "_describe", lambda *_: device),
    ):
        yield compiled


def compile_call(capability, function, *args, **kwargs):
    with compiling_for(capability) as compiled:
        function(*args, **kwargs)
    return compiled


def _disassemble(kernel, tool, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [tool.path, *options, cubin.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def resource_usage(kernel):
    """cuobjdump's counts, such as REG, and STACK, which is where spilled registers go."""
    report = _disassemble(kernel, triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
    return {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", report)}


def waits_after_every_mma(kernel):
    """Whether ptxas gave up on overlapping Hopper's MMAs, which it does without failing."""
    machine_code = _disassemble(kernel, triton.knobs.nvidia.nvdisasm, "--print-code")
    return all("gsb" in line for line in machine_code.splitlines() if "GMMA." in line)


def fused_by_the_compiler(kernel):
    """Whether the PTX has a multiply or add that ptxas is free to fuse with its neighbour."""
    return bool(re.search(r"\s(?:mul|add|sub)\.f32\s", kernel.asm["ptx"]))


def mma_instructions(kernel):
    pattern = r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]*"
    return set(re.findall(pattern, kernel.asm["ptx"]))


def float_sums(kernel):
    """Each floating-point sum's number of terms, and its operand's type and layout spelled out."""
    ir = kernel.asm["ttgir"]
    aliases = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", ir, re.MULTILINE))

    def spell_out(text):
        return re.sub(r"#\w+\b(?!\.)", lambda name: spell_out(aliases[name[0]]), text)

    pattern = r'"tt\.reduce"\(.*?axis = (\d+)(.*?)\}\) : \((tensor<.*?>)\) ->'
    return [
        (int(re.findall(r"(\d+)x", operand)[int(axis)]), spell_out(operand))
        for axis, body, operand in re.findall(pattern, ir, re.DOTALL)
        if "arith.addf" in body
    ]

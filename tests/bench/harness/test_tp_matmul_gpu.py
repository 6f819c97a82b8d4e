"""`tp_matmul` over NCCL, on as many GPUs as there are."""

import pytest
import torch

import samebits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", ["k=4096,n=1024", "k=1000,n=72"])
def test_the_triton_kernel_keeps_its_claims(shape):
    record = samebits.check("tp_matmul", "triton", shape=shape, device="cuda", sweep="quick")
    verdicts = {name: result.verdict for name, result in record.checks.items()}
    assert record.accurate and record.timings, record.reason
    assert verdicts.pop("ranks") == ("same" if torch.cuda.device_count() > 1 else "skipped")
    assert set(verdicts.values()) == {"same"}

"""The stand-in's own tests. It would prove nothing if it let these mistakes pass."""

import pytest
import torch

from samebits._core import cuda

MISTAKES = {
    "one device": lambda x: x + torch.ones(3),
    "numpy": lambda x: x.numpy(),
    "generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "capturing": lambda x: cuda.capture(lambda: x * x.sum().item(), trusted=True),
    "integers": lambda x: x.long()[None] @ x.long()[:, None],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cuda_refuses_is_refused(message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        MISTAKES[message](torch.ones(3, device="cuda"))


def test_a_graph_replays_on_new_values():
    x = torch.ones(3, device="cuda")
    replay, out = cuda.capture(lambda: x * 2 + 1, trusted=True)
    x.fill_(5)
    replay()
    assert out.tolist() == [11] * 3

"""A function on a CUDA GPU."""

import pytest
import torch
from function_testing import check, differing, normal, total, verdicts

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("flawed", [False, True])
def test_a_graph_of_a_function_that_writes_in_place(flawed):
    def add_and_sum(x, residual):
        residual += x
        return total(residual, flawed and torch.cuda.is_current_stream_capturing()).to(x.dtype)

    args = normal(3, 16).cuda(), normal(3, 16, seed=1).cuda()
    record = check(add_and_sum, *args, batched=(0, 1), mutates=1, checks=["batch", "graph"])
    assert verdicts(record)["batch"] == "same"
    assert differing(record) == ({"graph"} if flawed else set())

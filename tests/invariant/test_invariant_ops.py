"""Each replacement by itself: torch's answer, and the same bits wherever a row lies."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import samebits
from samebits._core import draws
from samebits._core.bits import same_bits
from samebits._invariant.block import covering
from samebits_kernels import _dispatch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
WIDTH = 173


def draw(*shape, seed=0, dtype=torch.float32):
    return draws.normal(str(seed), *shape).to(dtype)  # torch.randn follows the instruction set


class Call(torch.nn.Module):
    def forward(self, function, *args):
        return function(*args)


def covered(function, *args):
    with samebits.invariant(call := Call()):
        return call(function, *args)


WEIGHTS = (draw(999, seed=9) / 16).bfloat16()


def fixed(x, *shape):
    return WEIGHTS[: math.prod(shape)].view(shape).to(x.dtype)


def picks(x):
    """Many entries of a row go to each of 7 places."""
    return (torch.arange(WIDTH) * 3 % 7).expand(x.shape)


def image(x):
    return x[:, :168].unflatten(1, (4, 6, 7))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


ROW_OPS = {
    **{name: getattr(torch, name) for name in ("exp", "sin", "cos", "tanh", "erf", "sigmoid")},
    **{name: getattr(functional, name) for name in ("silu", "gelu", "mish", "softplus", "elu")},
    **{
        name: lambda x, name=name: getattr(torch, name)(x.abs() + 1)
        for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "log1p")
    },
    "gelu-tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu-in-place": lambda x: (y := x.clone(), functional.silu(y, inplace=True))[0],
    "sigmoid-of-half": lambda x: x.chunk(2, -1)[1].sigmoid(),
    "square": lambda x: x.pow(2),
    "cube": lambda x: torch.pow(x, 3.0),
    "power": lambda x: (x.abs() + 1) ** -0.3,
    "scaled-add": lambda x: torch.add(x, x.flip(-1), alpha=0.3),
    "complex": lambda x: (torch.complex(x.float(), x.float() / 3) * (0.3 + 0.7j)).real.to(x.dtype),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "sum": lambda x: x[:, :168].unflatten(1, (4, 6, 7)).sum((1, 3)),
    "var": lambda x: x.var(dim=-1, unbiased=False),
    "std": lambda x: torch.std(x, 1, keepdim=True),
    "norm": lambda x: x.norm(dim=-1),
    "normalize": lambda x: functional.normalize(x, dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "layer-norm": lambda x: functional.layer_norm(x, [WIDTH], x.new_full([WIDTH], 2), None),
    "rms-norm": lambda x: functional.rms_norm(x, [WIDTH], None, 1e-6),
    "softmax": lambda x: functional.softmax(x, dim=-1, dtype=torch.float32),
    "log-softmax": lambda x: x.log_softmax(1),
    "topk": lambda x: x.topk(3).values,
    "cumsum": lambda x: (x / 8).cumsum(-1),
    "glu": lambda x: functional.glu(x[:, 1:]),
    "cosine": lambda x: functional.cosine_similarity(x, x.flip(-1)),
    "linalg-norm": lambda x: torch.linalg.norm(x, dim=1),
    "named": lambda x: torch.matmul(other=fixed(x, WIDTH, 5), input=torch.sigmoid(input=x)),
    "aten": lambda x: torch.ops.aten.mm.default(x, fixed(x, WIDTH, 5)),
    "vector": lambda x: x @ fixed(x, WIDTH),
    "addmm-in-place": lambda x: x[:, :5].clone().addmm_(x, fixed(x, WIDTH, 5), beta=0.5),
    "einsum": lambda x: torch.einsum(
        "b...ij,jk,zi->b...k", image(x), fixed(x, 7, 3), fixed(x, 2, 6)
    ),
    "einsum-implicit": lambda x: torch.einsum("abcd,cd", image(x), fixed(x, 6, 7)),
    "einsum-batched": lambda x: torch.einsum("bhid,bhjd->bhji", image(x) / 8, image(x)[:, :, :2]),
    "depthwise": lambda x: functional.conv1d(
        image(x).flatten(2), fixed(x, 4, 1, 3), fixed(x, 4), padding=2, groups=4
    ),
    "conv2d": lambda x: functional.conv2d(
        image(x), fixed(x, 6, 2, 3, 2), fixed(x, 6), (2, 1), 1, (1, 2), 2
    ),
    "conv-same": lambda x: functional.conv1d(x[:, None], fixed(x, 3, 1, 5), padding="same"),
    "conv-transposed": lambda x: functional.conv_transpose2d(
        image(x), fixed(x, 4, 3, 3, 2), None, 2, 1, 1, 2
    ),
    "batch-norm": lambda x: functional.batch_norm(
        image(x), fixed(x, 4), 1 + fixed(x, 4), fixed(x, 4)
    ),
    "group-norm": lambda x: functional.group_norm(image(x), 2),
    "scatter-add": lambda x: x[:, :7].scatter_add(1, picks(x), x / 4),
    "index-add": lambda x: x[:, :7].clone().index_add_(1, picks(x)[0], x, alpha=0.25),
    "index-put": lambda x: x[:, :7].index_put(
        (torch.arange(len(x))[:, None], picks(x)), x / 4, True
    ),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_row_ops_are_right_and_ignore_their_place(dtype, threads):
    x = 2 * draw(211, WIDTH, dtype=dtype)
    for name, op in ROW_OPS.items():
        whole = covered(op, x)
        assert whole.dtype == op(x).dtype, name
        eps = torch.finfo(whole.dtype).eps
        torch.testing.assert_close(
            whole.double(), op(x.double()).double(), rtol=8 * eps, atol=8 * eps, msg=name
        )
        assert same_bits(covered(op, x[1:]), whole[1:]), name
        assert all(same_bits(covered(op, x[at, None]), whole[at, None]) for at in range(3)), name


def test_out_is_written_and_returned():
    x, weight, out = draw(9, WIDTH), draw(WIDTH, 5), torch.empty(0)
    assert covered(lambda: torch.mm(x, weight, out=out)) is out
    assert same_bits(out, covered(torch.mm, x, weight))
    assert same_bits(covered(lambda: torch.exp(x, out=torch.empty_like(x))), covered(torch.exp, x))


def test_an_accumulating_scatter_has_no_order():
    x, index = draw(999, 4) ** 3, torch.arange(999) % 3
    calls = [
        (torch.zeros(3, 4), (at,), terms, True)
        for at, terms in ((index, x), (index.flip(0), x.flip(0)))
    ]
    assert not same_bits(*(torch.index_put(*call) for call in calls))
    assert same_bits(*(covered(torch.index_put_, *call) for call in calls))


def test_stock_activations_do_depend_on_their_place():
    x = draw(211, WIDTH)
    assert not same_bits(torch.stack([functional.silu(row) for row in x]), functional.silu(x))


def test_a_sum_has_no_order_and_keeps_what_is_not_finite():
    x = draw(50, 999) ** 3
    assert same_bits(_dispatch.row_sum(x), _dispatch.row_sum(x.flip(1)))
    x[0, 5], x[1, 5] = torch.inf, torch.nan
    exact = x.double().sum(1, keepdim=True).float()
    torch.testing.assert_close(_dispatch.row_sum(x), exact, equal_nan=True)


def test_every_row_op_has_torchs_gradient():
    x, weights = 2 * draw(5, WIDTH), draw(50 * WIDTH, seed=1)
    for name, op in ROW_OPS.items():
        ours = []
        for run, operands in ((covered, x.clone()), (lambda op, x: op(x), x.double())):
            out = run(op, operands.requires_grad_()).flatten()
            ours += torch.autograd.grad((out * weights[: len(out)]).sum(), operands)
        assert (ours[0] - ours[1]).norm() < 1e-5 * ours[1].norm(), name


@torch.library.custom_op("samebits_tests::scale_", mutates_args=["x"])
def scale_(x: torch.Tensor) -> None:
    x /= x.sum(-1, keepdim=True)


@torch.library.custom_op("samebits_tests::quantise", mutates_args=[])
def quantise(x: torch.Tensor) -> torch.Tensor:
    return (x / x.sum()).to(torch.int8)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.cumprod(1),
        lambda x: x.norm(p=3, dim=1),
        lambda x: x.scatter_reduce(1, torch.zeros(3, 5).long(), x, "prod"),
        lambda x: x + 0 * torch.rand_like(x),
        lambda x: (y := x.clone(), scale_(y))[0],
        lambda x: (y := x.clone(), torch.ops.samebits_tests.scale_(x=y))[0],
        lambda x: (y := x.clone(), torch._foreach_exp_([y]))[0],
        quantise,
        lambda x: torch.from_numpy(x.numpy().sum(1)),
        lambda x: (x.data_ptr(), x)[1],
    ],
)
def test_anything_else_raises_or_is_listed_and_runs_as_usual(op):
    x = draw(3, 5)
    with pytest.raises(samebits.NotInvariantError):
        covered(op, x)
    with covering(call := Call()) as coverage:
        result = call(op, x)
    assert same_bits(result, op(x)) and len(coverage.uncovered) == 1


def cancelling(count, n, k, dtype):
    """Operands whose exact product is 0, so that a result is its rounding errors alone."""
    order = torch.randperm(2 * k, generator=torch.Generator().manual_seed(0))
    x, weight = draw(count, k, dtype=dtype) ** 3, draw(n, k, seed=1, dtype=dtype)
    return torch.cat([x, -x], 1)[:, order], torch.cat([weight, weight], 1)[:, order]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n", "k"), [(3, 40), (109, 36), (192, 800)])
def test_linear_ignores_the_number_of_rows(n, k, dtype, threads):
    (x, weight), bias = cancelling(300, n, k, dtype), draw(n, dtype=dtype) / 2**14
    whole = covered(functional.linear, x, weight, bias)
    for count in (1, 2, 3, 5, 16, 17, 100):
        assert same_bits(covered(functional.linear, x[-count:], weight, bias), whole[-count:])
    exact = functional.linear(x.abs().double(), weight.abs().double(), bias.double())
    ours = covered(functional.linear, x.abs(), weight.abs(), bias)
    assert (ours - exact).norm() < 8 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_depends_on_the_visible_keys_alone(dtype, threads):
    q = draw(2, 6, 150, 20, dtype=dtype)
    k, v = draw(2, 2, 300, 20, seed=1, dtype=dtype), draw(2, 2, 300, 33, seed=2, dtype=dtype)
    visible, bias = draw(2, 150, 300, seed=3) > 0, draw(2, 6, 150, 300, seed=4)
    visible[:, :, 7] = visible[:, 0] = False
    wide = q.double(), k.double(), v.double(), bias.double().where(visible[:, None], -torch.inf)
    exact = functional.scaled_dot_product_attention(*wide, enable_gqa=True)
    k[:, :, 7] = v[:, :, 7] = torch.nan
    whole = _dispatch.attention(q, k, v, visible[:, None], bias)
    assert (whole - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()
    for at in (1, 77, 149):
        seen = visible[1, at]
        operands = q[1:, :, at, None], k[1:, :, seen], v[1:, :, seen]
        alone = _dispatch.attention(*operands, None, bias=bias[1:, :, at, None, seen])
        assert same_bits(alone, whole[1:, :, at, None])


@pytest.mark.slow
@pytest.mark.parametrize(("aten", "onednn"), [("avx2", "AVX2"), ("default", "SSE41")])
def test_the_same_holds_with_narrower_vectors(aten, onednn):
    env = os.environ | {"ATEN_CPU_CAPABILITY": aten, "ONEDNN_MAX_CPU_ISA": onednn}
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-m", "not slow", "-k", "not stock"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout

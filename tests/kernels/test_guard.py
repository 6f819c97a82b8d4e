"""Every kernel gives true values or refuses, under torch's tracers, autograd and freed memory."""

import operator
from dataclasses import replace

import pytest
import torch
from kernel_testing import both, draw, indices, same
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from samebits_kernels import PagedBatch, cpu, portable
from samebits_kernels.cpu import _activations, _attention, _matmul, _rows

X, ONES = draw(0, torch.float32, 4, 4), torch.ones(1, 4, 1, 4)
BATCH = PagedBatch(
    block_table=indices([[0]]),
    query_start=indices([0, 4]),
    kv_len=indices([4]),
    max_query_len=4,
    max_kv_len=4,
)


def calls_of(module):
    """Each takes one [4, 4] tensor, and hands it on as it is where the kernel's shapes allow."""
    calls = {
        "matmul": lambda x: module.matmul(X, x),
        "softmax": module.softmax,
        "log_softmax": module.log_softmax,
        "rmsnorm": lambda x: module.rmsnorm(x=x, weight=X[0], eps=1e-5),
        "attention": lambda x: module.attention(x[:, None], ONES, X[None, :, None], BATCH),
        "linear_attention": lambda x: module.linear_attention(
            ONES, ONES, ONES, -ONES[..., 0], None, x[None, None]
        )[1],
    }
    return {f"{module.__name__.split('.')[1]}.{name}": call for name, call in calls.items()}


CALLS = calls_of(cpu) | calls_of(portable)
CALLS["linear"] = lambda x: _matmul.linear(x[None], X)
CALLS["sequential_product"] = lambda x: _matmul.sequential_product(x[None], X[None])
CALLS["dense"] = lambda x: _attention.dense(x[None, None], X[None, None], X[None, None])
CALLS["rows"] = lambda x: _rows.rmsnorm(x[None], X[0], 1e-5)
CALLS["activation"] = lambda x: _activations.activation(x, "silu")
every_kernel = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def under_fake_mode(call):
    with FakeTensorMode(allow_non_fake_inputs=True):
        call(X)


def with_a_tangent(call):
    with forward_ad.dual_level():
        call(forward_ad.make_dual(X, X))


@every_kernel
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_refused(call):
    for trace in (
        lambda call: torch.jit.trace(lambda x: call(x), X),
        lambda call: make_fx(lambda x: call(x))(X),
        lambda call: make_fx(lambda x: call(x), pre_dispatch=True)(X),
        lambda call: torch.vmap(call)(X[None]),
        lambda call: torch.func.grad(lambda x: call(x).sum())(X),
        lambda call: torch.func.functionalize(call)(X),
        under_fake_mode,
        with_a_tangent,
    ):
        with pytest.raises(ValueError, match="cannot run under"):
            trace(call)
    with FlopCounterMode(display=False):  # a mode that only watches is no tracer
        watched = call(X)
    assert same(watched, call(X))


def test_torch_compile_gives_the_eager_bits():
    def everything(x):
        return [call(x * 2) * 2 for call in CALLS.values()]

    def backend(module, _):
        compiled_ops.update(node.target for node in module.graph.nodes if "call" in node.op)
        return module

    compiled_ops = set()
    assert all(map(same, torch.compile(everything, backend=backend)(X), everything(X)))
    for call in CALLS.values():  # enough to exhaust torch's limit of recompilations
        assert same(torch.compile(call, backend=backend)(X), call(X))
    # A compiler would reorder the sums of `portable`, so it must see none of them.
    assert compiled_ops <= {operator.mul, operator.getitem, operator.neg}
    torch.compiler.reset()


@every_kernel
def test_a_gradient_is_never_cut_in_silence(call):
    x = X.clone().requires_grad_()
    out = call(x)
    assert same(out.detach(), call(X))
    with pytest.raises(RuntimeError, match="no backward pass"):
        (x.sum() + out.mul_(2).sum()).backward()
    with torch.no_grad():
        assert not call(x).requires_grad


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("name", ["cpu.matmul", "cpu.rmsnorm", "portable.softmax", "activation"])
def test_a_tensor_without_its_memory_is_refused(name):
    def with_storage_of(size, transposed=False):
        flat = torch.ones(24)
        x = flat[8:].view(4, 4)
        x = x.T if transposed else x
        flat.untyped_storage().resize_(size)
        return x

    assert same(CALLS[name](with_storage_of(96, True)), CALLS[name](torch.ones(4, 4)))
    for x in (
        *(with_storage_of(size, transposed) for size in (0, 92) for transposed in (False, True)),
        *(X.to("meta"), X.to_sparse(), torch._neg_view(X), torch._efficientzerotensor(4, 4)),
        FakeTensorMode().from_tensor(X),
    ):
        with pytest.raises(ValueError, match="dense tensor"):
            CALLS[name](x)


@both
def test_a_freed_table_and_an_endless_view_are_refused(kernels):
    batch = replace(BATCH, kv_len=indices([4]))
    batch.kv_len.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        kernels.attention(ONES[0], ONES, ONES, batch)
    endless = torch.ones(1, 1).expand(1, 2**62)
    with pytest.raises(ValueError, match="elements"):
        kernels.matmul(endless, endless.T)


@both
@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("softcap", [torch.inf, torch.nan, 0, -1, 1e300, 1e-300]),
        ("scale", [torch.inf, torch.nan, -1e300]),
        ("window", [0, -1, 2.5, torch.inf, torch.nan]),
    ],
)
def test_an_option_with_no_meaning_is_refused(kernels, option, values):
    for value in values:
        with pytest.raises(ValueError, match=option):
            kernels.attention(ONES[0], ONES, ONES, BATCH, **{option: value})


@both
@pytest.mark.parametrize("options", [{"softcap": 3e38}, {"window": 2**70}, {"window": 4.0}])
def test_a_limit_that_is_never_reached_changes_nothing(kernels, options):
    arguments = X[:, None], X[None, :, None], X.T[None, :, None], BATCH
    assert same(kernels.attention(*arguments, **options), kernels.attention(*arguments))


@both
def test_queries_that_no_request_owns_are_refused(kernels):
    with pytest.raises(ValueError, match="query_start"):
        kernels.attention(ONES[0], ONES, ONES, replace(BATCH, query_start=indices([0, 3])))

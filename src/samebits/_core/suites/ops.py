"""The table of ops: all that is known of one before torch is imported.

docs/architecture.md shows how to add one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from samebits._core.errors import UsageError
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.dtypes import DTYPES, FLOATS
from samebits._core.suites.presets import Preset

Sizes = dict[str, int]

FUNCTION = "function"  # the op that a user's example defines
MIN_CONTEXT = 8
BASIC_CHECKS = ("rerun", "process", "threads", "graph", "batch", "position", "neighbours")
ROW_CHECKS = (*BASIC_CHECKS, "layout")
_SEQUENCE_CHECKS = ("cache", "chunk", "chain", "tree")
_HEADS = ("heads", "kv_heads", "head_dim")
_OURS = ("cpu", "portable", "triton")


class NoSuchLayer(UsageError):
    """A model does not use the op."""


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    name: str
    signature: str
    source: str  # module:class, which draws the inputs and computes the fp64 reference
    checks: tuple[str, ...]
    keys: tuple[str, ...]  # of a shape
    default_shape: str
    of_model: Callable[[Preset, str], Sizes]  # its sizes, given a model and a layer's name
    optional_keys: tuple[str, ...] = ()
    default_sizes: Mapping[str, int] = field(default_factory=dict)
    validate: Callable[[Sizes], None] = lambda _: None
    dtypes: tuple[str, ...] = FLOATS
    # The shape and dtype of each result, from a call's arguments. Several come as a tuple.
    returns: Callable[..., list[tuple[Any, Any]]] = lambda x, *_: [(x.shape, x.dtype)]
    paged: bool = False  # a kernel may take a paged cache, and ours do
    on_ranks: bool = False  # a team of processes makes its calls
    baseline: str | None = None  # module:function for the kernel `torch`, if it is a plain one
    ours: tuple[str, ...] = ()  # the packages of samebits_kernels with a function of this name
    # Its place in the built-in decoder: in every layer, after the logits, or the whole of it.
    decoder: Literal["layer", "sampler", "whole"] | None = None

    @property
    def takes_a_set(self) -> bool:
        """Whether its kernel is a set of other ops' kernels."""
        return self.decoder == "whole"

    @property
    def takes_any_keys(self) -> bool:
        """Whether a shape's keys are the user's own, to be passed to a builder."""
        return not self.keys


def weights_of(model: Preset) -> dict[str, tuple[int, int]]:
    """Return the (k, n) of each weight, fused as serving engines fuse them."""
    return {
        "qkv": (model.hidden, (model.heads + 2 * model.kv_heads) * model.head_dim),
        "out": (model.heads * model.head_dim, model.hidden),
        "up": (model.hidden, 2 * model.intermediate),
        "down": (model.intermediate, model.hidden),
        "head": (model.hidden, model.vocab),
    }


def _weight_sizes(model: Preset, layer: str) -> Sizes:
    return dict(zip("kn", weights_of(model)[layer], strict=True))


def _fields(*names: str) -> Callable[[Preset, str], Sizes]:
    return lambda model, _: {name: getattr(model, name) for name in names}


def _product(a: Any, b: Any, *_: Any) -> list[tuple[Any, Any]]:
    return [((len(a), b.shape[1]), a.dtype)]


def _recurrent_sizes(model: Preset, _: str) -> Sizes:
    if not model.recurrent:
        raise NoSuchLayer(f"{model.name} has no gated delta rule or Mamba-2 layer")
    return dict(model.recurrent)


def _validate_context(sizes: Sizes) -> None:
    if sizes["context"] < MIN_CONTEXT:
        raise UsageError(f"context must be at least {MIN_CONTEXT}, to hold a prefix and drafts")


def _validate_attention(sizes: Sizes) -> None:
    if sizes["heads"] % sizes["kv_heads"]:
        raise UsageError(
            f"heads ({sizes['heads']}) must be a multiple of kv_heads ({sizes['kv_heads']})"
        )
    _validate_context(sizes)


def _validate_decoder(sizes: Sizes) -> None:
    _validate_attention(sizes)
    if sizes["head_dim"] % 2:
        raise UsageError(f"rotary positions need an even head_dim, not {sizes['head_dim']}")
    if sizes["vocab"] < 2:
        raise UsageError("vocab must be at least 2, so that a draft can be wrong")


_TABLE = (
    OpSpec(
        name="matmul",
        signature="fn(a[M,K], b[K,N])",
        source="samebits._bench.ops.matmul:Matmul",
        checks=ROW_CHECKS,
        keys=("k", "n"),
        default_shape="smollm2-135m,layer=out",
        of_model=_weight_sizes,
        dtypes=DTYPES,
        returns=_product,
        baseline="torch:matmul",
        ours=_OURS,
        decoder="layer",
    ),
    OpSpec(
        name="tp_matmul",
        signature="fn(a[M,K/R], b[K/R,N], group)",
        source="samebits._bench.ops.tp_matmul:TPMatmul",
        checks=("rerun", "batch", "position", "neighbours", "ranks"),
        keys=("k", "n"),
        default_shape="smollm2-135m,layer=down",
        of_model=_weight_sizes,
        returns=_product,
        on_ranks=True,
        ours=("cpu", "triton"),
    ),
    *(
        OpSpec(
            name=name,
            signature="fn(x[M,W])",
            source=f"samebits._bench.ops.softmax:{source}",
            checks=(*ROW_CHECKS, "padding"),
            keys=("width",),
            default_shape="width=4096",
            of_model=lambda model, _: {"width": model.vocab},
            baseline=f"samebits._bench.adapters.stock:{name}",
            ours=_OURS,
            decoder="sampler",
        )
        for name, source in (("softmax", "Softmax"), ("log_softmax", "LogSoftmax"))
    ),
    OpSpec(
        name="rmsnorm",
        signature="fn(x[M,W], weight[W], eps)",
        source="samebits._bench.ops.rmsnorm:RMSNorm",
        checks=ROW_CHECKS,
        keys=("width",),
        default_shape="smollm2-135m",
        of_model=lambda model, _: {"width": model.hidden},
        baseline="samebits._bench.adapters.stock:rmsnorm",
        ours=_OURS,
        decoder="layer",
    ),
    OpSpec(
        name="attention",
        signature="fn(q[B,H,L,D], k[B,Hkv,S,D], v, mask[B,1,L,S])",
        source="samebits._bench.ops.attention:Attention",
        checks=(*ROW_CHECKS, *_SEQUENCE_CHECKS, "padding", "page", "stale", "poison"),
        keys=(*_HEADS, "context", "window", "softcap"),
        optional_keys=("window", "softcap"),
        default_shape="smollm2-135m",
        default_sizes={"context": 600},
        of_model=_fields(*_HEADS),
        validate=_validate_attention,
        paged=True,
        ours=_OURS,
        decoder="layer",
    ),
    OpSpec(
        name="linear_attention",
        signature="fn(q[B,L,H,Dk], k, v[B,L,H,Dv], g[B,L,H], beta, state[B,H,Dk,Dv])",
        source="samebits._bench.ops.linear_attention:LinearAttention",
        checks=(*ROW_CHECKS, "cache", "chunk", "chain", "padding"),
        keys=("heads", "key_dim", "value_dim", "context", "mamba"),
        optional_keys=("mamba",),
        default_shape="qwen3-next,heads=2",  # heads are independent, and each state is large
        default_sizes={"context": 200},
        of_model=_recurrent_sizes,
        validate=_validate_context,
        returns=lambda q, k, v, g, beta, state: [(x.shape, x.dtype) for x in (v, state)],
        baseline="samebits._bench.ops.linear_attention:stock",
        ours=_OURS,
    ),
    OpSpec(
        name="verify",
        signature="a set of kernels, run in a small decoder through to logits",
        source="samebits._bench.ops.verify:Verify",
        checks=(*BASIC_CHECKS, *_SEQUENCE_CHECKS, "rollback"),
        keys=("hidden", "intermediate", *_HEADS, "context", "layers", "vocab"),
        default_shape="smollm2-135m",
        default_sizes={"context": 160, "layers": 2, "vocab": 4096},
        of_model=_fields("hidden", "intermediate", *_HEADS),
        validate=_validate_decoder,
        decoder="whole",
    ),
    OpSpec(
        name=FUNCTION,
        signature="returns dict(fn=..., args=...), as check_function takes them",
        source="samebits._bench.ops.function.op:FunctionOp",
        checks=(*(name for name in ROW_CHECKS if name != "process"), "variants", "cache", "chunk"),
        keys=(),  # any: they are passed to the kernel
        default_shape="example",
        of_model=lambda model, _: {},
    ),
)
OPS = {op.name: op for op in _TABLE}
DECODER_OPS = tuple(op.name for op in _TABLE if op.decoder)
DECODER_PARTS = tuple(op.name for op in _TABLE if op.decoder in ("layer", "sampler"))


def checks_of(op: str) -> list[str]:
    """Return an op's checks in the order in which they run. A model or a server has none."""
    return [name for name in CHECKS if op in OPS and name in OPS[op].checks]

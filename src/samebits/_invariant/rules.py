"""What to do with each torch function, by its name without outer underscores.

A function that is in no table is refused, so a missing name never costs a silent difference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._invariant import attention, pointwise, products, rows
from samebits._invariant.gradients import Func, wanted, with_gradient
from samebits_kernels._validate import require

# These make views or new tensors, describe a tensor, or keep autograd's books.
FREE = """
    get set len iter repr format deepcopy reduce_ex setstate size dim numel stride storage_offset
    is_floating_point is_complex is_contiguous element_size untyped_storage index int bool tensor
    as_tensor asarray scalar_tensor from_numpy arange linspace eye empty empty_like empty_strided
    zeros zeros_like ones ones_like full full_like new new_empty new_zeros new_ones new_full
    new_tensor detach requires_grad view view_as unflatten squeeze unsqueeze expand expand_as
    broadcast_to broadcast_tensors as_strided transpose t permute movedim moveaxis swapaxes
    swapdims narrow select unbind chunk split split_with_sizes tensor_split diagonal view_as_real
    view_as_complex real imag backward grad register_hook retain_grad record_stream assert_async
    assert share_memory alias
""".split()  # noqa: SIM905

# These move, select or compare values, or do arithmetic whose every result IEEE 754 fixes.
_EXACT = """
    getitem setitem zero fill to type type_as float half bfloat16 double cpu cuda pin_memory clone
    copy to_copy contiguous reshape reshape_as flatten ravel unfold cat concat concatenate stack
    hstack vstack repeat repeat_interleave tile roll flip pad pad_sequence tril triu diag
    diag_embed block_diag meshgrid where masked_fill masked_select masked_scatter gather take
    take_along_dim index_select index_copy index_fill embedding complex conj max min amax amin
    aminmax maximum minimum fmax fmin median nanmedian kthvalue cummax cummin sort unique clamp
    clamp_min clamp_max clip relu relu6 hardtanh threshold neg negative pos sign copysign floor
    ceil round trunc frac frexp ldexp nan_to_num pixel_shuffle pixel_unshuffle max_pool1d
    max_pool2d max_pool3d outer diff floordiv floor_divide mod remainder fmod radd leaky_relu prelu
    nll_loss histc quantile nanquantile all_gather all_gather_into_tensor broadcast
"""

# The place of `dim` among the arguments of an op that reduces an axis, or that mixes its entries.
REDUCTIONS = dict.fromkeys(
    "sum mean var std logsumexp max min amax amin aminmax median nanmedian".split(),  # noqa: SIM905
    1,
) | dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "quantile", "nanquantile"), 2)
ALONG_AN_AXIS = dict.fromkeys(("softmax", "log_softmax", "cumsum", "sort", "cummax", "cummin"), 1)
ALONG_AN_AXIS["topk"] = 2
# Their other tensors give only a dtype, a device or a shape.
FIRST_OPERAND_ONLY = ("to", "type_as", "reshape_as")
RANDOM = ("rand", "normal", "uniform", "exponential", "bernoulli")  # as prefixes
ESCAPES = ("data_ptr", "numpy", "array", "dlpack", "item", "tolist")


@dataclass(frozen=True)
class Rule:
    """`run(func, *args, **kwargs)` replaces an op, and raises ValueError where it cannot."""

    run: Func | None = None
    family: str = "norm"
    exact_if: Callable[[tuple[Any, ...], dict[str, Any]], Any] | None = None  # needs no `run`
    is_product: bool = False  # autocast gives these 16 bits, and its other ops 32
    remedy: str = ""


def _kernel(kernel: Func) -> Func:
    """Give a kernel the gradient of the function that it replaces."""

    def run(func: Func, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if kernel in (rows.total, rows.mean, rows.cumsum) and wanted(x):
            x = x.clone()  # torch saves no input for these, so `x /= x.sum()` is legal
        return with_gradient(kernel, func, x, *args, **kwargs)

    return run


def _formula(formula: Func) -> Func:
    """Use a function that keeps its own gradient."""
    return lambda func, /, *args, **kwargs: formula(*args, **kwargs)


def _refuse(reason: str, /, *args: Any, **kwargs: Any) -> None:
    require(False, reason)


def _argument(args: tuple[Any, ...], kwargs: Any, place: int, name: str, default: Any) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


def _no_dropout(args: tuple[Any, ...], kwargs: Any) -> bool:
    training = _argument(args, kwargs, 2, "training", kwargs.get("train", True))
    return not training or not _argument(args, kwargs, 1, "p", 0.5)


def _no_repeats(args: tuple[Any, ...], kwargs: Any) -> bool:
    index = _argument(args, kwargs, 2, "index", None)
    return kwargs.get("alpha", 1) == 1 and len(index.unique()) == index.numel()


def _selects(args: tuple[Any, ...], kwargs: Any) -> bool:
    return _argument(args, kwargs, 4, "reduce", None) in (None, "amax", "amin")


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * pointwise.elementwise(torch.sigmoid, gates)


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_EVAL = "Call model.eval(), or set its dropout to 0."
_product = partial(Rule, family="matmul", is_product=True)
_pointwise = partial(Rule, pointwise.without_tails, "activation")

RULES: dict[str, Rule] = {
    **_named(_EXACT, Rule(exact_if=lambda args, kwargs: True)),
    "linear": _product(_formula(products.linear)),
    **_named("matmul mm bmm mv dot", _product(_formula(products.matmul))),
    "rmatmul": _product(lambda func, b, a: products.matmul(a, b)),
    **_named("addmm baddbmm addmv", _product(_formula(products.addmm))),
    "einsum": _product(_formula(products.einsum)),
    **_named("conv1d conv2d conv3d", _product(_kernel(products.convolution))),
    **_named(
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        _product(_kernel(products.transposed_convolution)),
    ),
    "scaled_dot_product_attention": _product(
        _formula(attention.scaled_dot_product_attention), family="attention"
    ),
    **{name: Rule(_kernel(getattr(rows, name)), "attention") for name in ("softmax", "logsumexp")},
    **{
        name: Rule(_kernel(getattr(rows, name)))
        for name in """mean var std norm linalg_norm layer_norm rms_norm log_softmax cross_entropy
            cosine_similarity cumsum scatter_add""".split()  # noqa: SIM905
    },
    "sum": Rule(_kernel(rows.total)),
    "linalg_vector_norm": Rule(_kernel(rows.vector_norm)),
    "topk": Rule(_formula(rows.topk)),
    "index_add": Rule(_kernel(rows.index_add), exact_if=_no_repeats),
    **_named("scatter scatter_reduce", Rule(_kernel(rows.scatter_add), exact_if=_selects)),
    "index_put": Rule(
        _kernel(rows.index_put),
        exact_if=lambda args, kwargs: not _argument(args, kwargs, 3, "accumulate", False),
    ),
    **dict.fromkeys(pointwise.NAMES, Rule(pointwise.elementwise, "activation")),
    "glu": Rule(_formula(_glu), "activation"),
    # Only the vector code fuses a + alpha × b, or the parts of complex arithmetic.
    **_named("add sub subtract rsub", _pointwise(lambda args, kwargs: kwargs.get("alpha", 1) == 1)),
    **_named(
        "mul multiply rmul truediv rtruediv rdiv div divide true_divide reciprocal square abs",
        _pointwise(lambda args, _: not any(isinstance(x, Tensor) and x.is_complex() for x in args)),
    ),
    **_named(
        "mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits",
        _pointwise(lambda args, kwargs: kwargs.get("reduction") != "none"),
    ),
    **_named(
        """group_norm instance_norm interpolate avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d""",
        Rule(pointwise.one_at_a_time),
    ),
    "batch_norm": Rule(_kernel(rows.batch_norm), remedy="Call model.eval()."),
    **_named(
        "dropout dropout1d dropout2d dropout3d alpha_dropout",
        Rule(partial(_refuse, "it is random in training mode"), exact_if=_no_dropout, remedy=_EVAL),
    ),
}

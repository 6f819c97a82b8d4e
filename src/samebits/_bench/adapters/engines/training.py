"""Calls Liger's and fla's kernels, which trainers use."""

from importlib.metadata import version

from torch import Tensor

from samebits._bench.adapters.engines.engine import Engine, stand_in

_LIGER = Engine(
    "liger_kernel", "liger-kernel", lambda _: stand_in("liger_kernel", "liger_kernel.ops")
)
_FLA = Engine(
    "fla",
    "fla-core",
    lambda _: stand_in("fla", "fla.ops", "fla.modules", __version__=version("fla-core")),
)


def _linear_attention(
    fla: Engine, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    rule, gates = ("simple_gla", {}) if beta is None else ("gated_delta_rule", {"beta": beta})
    form = "fused_recurrent" if q.shape[1] == 1 else "chunk"
    scan = fla.get(f"ops.{rule}:{form}_{rule}")
    return scan(q, k, v, g=g, **gates, scale=1.0, initial_state=state, output_final_state=True)


KERNELS = [
    _LIGER.kernel("softmax", "ops.softmax:LigerSoftmaxFunction.apply"),
    _LIGER.kernel("rmsnorm", "ops.rms_norm:LigerRMSNormFunction.apply"),
    _FLA.kernel("softmax", lambda e, x: e.get("ops.utils:softmax_fwd")(x.contiguous(), x.dtype)),
    _FLA.kernel(
        "rmsnorm",
        lambda e, x, w, eps: e.get("modules.norm.layernorm:rms_norm")(x, w, None, eps=eps),
    ),
    _FLA.kernel("linear_attention", _linear_attention),
]

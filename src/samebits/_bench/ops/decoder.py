"""The built-in Llama-style decoder, with random weights.

Everything between the kernels is elementwise and gives the same bits at any position in a tensor,
so that any drift in the logits comes from the kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from samebits._bench.ops.matmul import draw_weight
from samebits._bench.ops.rmsnorm import draw_gain
from samebits._core import draws
from samebits._core.suites.ops import weights_of
from samebits._core.suites.presets import Preset

_LOGIT_SPREAD = 4.0  # gives top-2 margins near 1, as trained models have
_TWINS = 8
_ROPE_BASE = 10_000.0


@dataclass(frozen=True)
class Dims(Preset):
    layers: int = 1

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The (k, n) of each layer's weights."""
        return {name: sizes for name, sizes in weights_of(self).items() if name != "head"}

    @property
    def parameters(self) -> int:
        """The number of weights that every token is multiplied by."""
        layer = sum(n * k for k, n in self.matrices.values())
        return self.layers * layer + self.vocab * self.hidden


@dataclass(frozen=True)
class Kernels:
    matmul: Callable[[Tensor, str], Tensor]  # x and a weight's name
    rmsnorm: Callable[[Tensor, str], Tensor]
    attention: Callable[[int, Tensor, Tensor, Tensor], Tensor]  # the layer, and the new q, k and v


def twin_columns(k: int) -> tuple[Tensor, Tensor]:
    """Return a few pairs of input channels that every weight treats alike, never channel 0."""
    pairs = min(_TWINS, k // 16)
    order = 1 + draws.permutation("twins", k - 1)
    return order[:pairs], order[pairs : 2 * pairs]


@lru_cache(maxsize=2)
def decoder_weights(dims: Dims, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    like = torch.empty(0, dtype=dtype, device=device)

    def matrix(name: str, n: int, k: int, std: float) -> Tensor:
        weight = draw_weight(lambda seed, rows: draws.normal(seed, rows, k) * std, name, n, k, like)
        left, right = twin_columns(k)
        weight[:, right] = weight[:, left]
        return weight

    weights = {
        "embedding": matrix("embedding", dims.vocab, dims.hidden, 1.0),
        "head": matrix("head", dims.vocab, dims.hidden, _LOGIT_SPREAD * dims.hidden**-0.5),
        "norm": draw_gain("norm", dims.hidden).to(like),
    }
    for layer in range(dims.layers):
        for name, (k, n) in dims.matrices.items():
            weights[f"{name} {layer}"] = matrix(f"{name} {layer}", n, k, 1.25 * k**-0.5)
        for name in (f"attention norm {layer}", f"mlp norm {layer}"):
            weights[name] = draw_gain(name, dims.hidden).to(like)
    return weights


def rotations(positions: int, head_dim: int) -> Tensor:
    """Return the cosines and signed sines of rotary positions, as [positions, 2, 1, head_dim]."""
    speeds = _ROPE_BASE ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    angles = torch.arange(positions)[:, None] * speeds
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)], 1)[:, :, None].float()


def hidden_states(dims: Dims, kernels: Kernels, x: Tensor, rotation: Tensor) -> Tensor:
    """Run embeddings x[T, hidden] through every layer. `rotation` has a row for each token."""
    wide = torch.promote_types(x.dtype, torch.float32)
    for layer in range(dims.layers):
        qkv = kernels.matmul(kernels.rmsnorm(x, f"attention norm {layer}"), f"qkv {layer}")
        qk, v = qkv.unflatten(1, (-1, dims.head_dim)).tensor_split([-dims.kv_heads], 1)
        qk = (qk * rotation[:, 0] + qk.roll(dims.head_dim // 2, -1) * rotation[:, 1]).to(x.dtype)
        q, k = qk.tensor_split([dims.heads], 1)
        mixed = kernels.attention(layer, q.contiguous(), k, v)
        x = x + kernels.matmul(mixed.flatten(1).contiguous(), f"out {layer}")

        both = kernels.matmul(kernels.rmsnorm(x, f"mlp norm {layer}"), f"up {layer}")
        gate, up = both.to(wide).chunk(2, 1)
        # SiLU through exp: torch's own rounds differently in its vector body and its scalar tail.
        gated = (gate / gate.neg().exp_().add_(1) * up).to(x.dtype)
        x = x + kernels.matmul(gated, f"down {layer}")
    return x


def logits(kernels: Kernels, hidden: Tensor) -> Tensor:
    return kernels.matmul(kernels.rmsnorm(hidden, "norm"), "head")

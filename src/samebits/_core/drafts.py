"""What rounding costs speculative sampling when the draft is the target itself."""

from torch import Tensor


def draft_mismatch(p: Tensor, q: Tensor, drafted: Tensor) -> tuple[Tensor, Tensor]:
    """Return |p/q - 1| at each drafted token, and the chance of a rejection.

    `p` and `q` are the target's and the draft's logprobs [..., V], and `drafted` broadcasts to
    [...]. The chance is the total variation distance between the two.
    """
    ratio_error = (p - q).take_along_dim(drafted[..., None], -1)[..., 0].expm1().abs()
    return ratio_error, (p.exp() - q.exp()).abs().sum(-1) / 2

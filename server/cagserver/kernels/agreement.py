"""Whether two ways to compute the same rows agree."""

from torch import Tensor

_TOLERANCE = 0.03
"""Of a row's norm. Rounding to bfloat16 gives a fifth of this, and a wrong key many times it."""


def require_close(
    what: str, served: Tensor, expected: Tensor, tolerance: float = _TOLERANCE
) -> None:
    served, expected = served.flatten(1).float(), expected.flatten(1).float()
    error = float(((served - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max())
    if not error <= tolerance:
        raise ValueError(f"{what} is off by {error:.0%}")

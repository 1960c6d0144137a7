"""Whether two ways to compute the same rows agree."""

from torch import Tensor

TOLERANCE = 0.03
"""Of a row's norm. Rounding to bfloat16 gives a fifth of this, and a wrong key many times it."""


def worst_error(served: Tensor, expected: Tensor) -> float:
    """Of any row, as a share of its norm."""
    served, expected = served.flatten(1).float(), expected.flatten(1).float()
    return float(((served - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max())


def require_close(
    what: str, served: Tensor, expected: Tensor, tolerance: float = TOLERANCE
) -> None:
    if not (error := worst_error(served, expected)) <= tolerance:
        raise ValueError(f"{what} is off by {error:.0%}")

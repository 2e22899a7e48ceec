"""Distances between two sets of feature vectors, each (N, D) in float64. The counts may differ."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

NEIGHBOURS = 3
PAIRS_AT_ONCE = 1 << 23  # 64 MB of float64


class _Precomputed(nn.Identity):
    """A placeholder network, which stops torchmetrics from downloading its own."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


def fid(real: Tensor, fake: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to each set (Heusel et al., 2017)."""
    if min(len(real), len(fake)) < real.shape[1]:
        return _fid_of_few(real, fake)
    from torchmetrics.image.fid import FrechetInceptionDistance  # This import takes a second.

    # Each worker scores alone, so syncing would wait for ranks that never call this.
    metric = FrechetInceptionDistance(_Precomputed(real.shape[1]), sync_on_compute=False).to(real.device)
    metric.update(real, real=True)
    metric.update(fake, real=False)
    return max(metric.compute().item(), 0.0)  # Rounding can put the FID of equal sets just below zero.


def _fid_of_few(real: Tensor, fake: Tensor) -> float:
    """Compute FID from an images × images matrix, which is smaller when features outnumber images.

    With each covariance as AᵀA, the trace of √(Σ₁Σ₂) is the sum of the singular values of A₁A₂ᵀ.
    """
    a, b = ((x - x.mean(0)) / (len(x) - 1) ** 0.5 for x in (real, fake))
    spreads = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(float((real.mean(0) - fake.mean(0)).square().sum() + spreads), 0.0)


def kid(real: Tensor, fake: Tensor) -> float:
    """Return the unbiased squared MMD under a cubic kernel (Bińkowski et al., 2018).

    All pairs are used, which gives the limit of the usual mean over random subsets without its noise.
    """
    across = _kernel_sum(real, fake) / (len(real) * len(fake))
    return float(_mean_kernel_within(real) + _mean_kernel_within(fake) - 2 * across)


def precision_and_recall(real: Tensor, fake: Tensor) -> tuple[float, float]:
    """Return the share of each set on the other's nearest-neighbour manifold (Kynkäänniemi et al., 2019)."""
    real_radii, fake_radii = _squared_radii(real), _squared_radii(fake)
    precise = torch.zeros_like(fake_radii, dtype=torch.bool)
    recalled = torch.zeros_like(real_radii, dtype=torch.bool)
    for rows, distances in _squared_distances(fake, real):
        precise[rows] = (distances <= real_radii).any(dim=1)
        recalled |= (distances <= fake_radii[rows, None]).any(dim=0)
    return precise.double().mean().item(), recalled.double().mean().item()


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b.T / a.shape[1] + 1) ** 3


def _kernel_sum(a: Tensor, b: Tensor) -> float:
    return sum(_kernel(a[rows], b).sum().item() for rows in _row_blocks(a, b))


def _mean_kernel_within(a: Tensor) -> float:
    with_itself = torch.vmap(_kernel)(a[:, None], a[:, None]).sum().item()
    return (_kernel_sum(a, a) - with_itself) / (len(a) * (len(a) - 1))


def _squared_radii(a: Tensor) -> Tensor:
    """Return the squared distance from each point to its k-th nearest neighbour."""
    nearest = min(NEIGHBOURS + 1, len(a))  # Each point's nearest neighbour is the point itself.
    radii = a.new_empty(len(a))
    for rows, distances in _squared_distances(a, a):
        radii[rows] = distances.topk(nearest, largest=False).values[:, -1]
    return radii


def _squared_distances(a: Tensor, b: Tensor) -> Iterator[tuple[slice, Tensor]]:
    # torch.cdist is avoided because it would copy all of b for every block.
    a_squares, b_squares = (torch.linalg.vector_norm(x, dim=1).square() for x in (a, b))
    for rows in _row_blocks(a, b):
        yield rows, torch.addmm(b_squares, a[rows], b.T, alpha=-2).add_(a_squares[rows, None])


def _row_blocks(a: Tensor, b: Tensor) -> Iterator[slice]:
    """Return slices of `a` so short that their pairs with all of `b` fit in memory."""
    count = max(1, PAIRS_AT_ONCE // len(b))
    return (slice(start, start + count) for start in range(0, len(a), count))

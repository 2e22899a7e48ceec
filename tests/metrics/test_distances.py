import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.distance import cdist
from torchmetrics.image.kid import KernelInceptionDistance

from freqdiff.metrics import distances
from freqdiff.metrics.distances import fid, kid, precision_and_recall


def two_sets(real_count, fake_count, width):
    """Correlated, non-negative and far from centred, as a network's features are."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(width, width)) / np.sqrt(width)
    real = np.maximum(rng.normal(size=(real_count, width)) @ mixing + 1, 0)
    fake = np.maximum(rng.normal(0.1, 1.1, size=(fake_count, width)) @ mixing + 1, 0)
    return real, fake


def measured(metric, real, fake):
    return metric(torch.from_numpy(real), torch.from_numpy(fake))


@pytest.fixture(params=[1 << 23, 700], ids=["at once", "in blocks"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(distances, "PAIRS_AT_ONCE", request.param)


def test_fid_agrees_with_the_matrix_square_root():
    real, fake = two_sets(300, 200, 16)
    a, b = np.cov(real.T), np.cov(fake.T)
    shift = real.mean(0) - fake.mean(0)
    expected = shift @ shift + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert measured(fid, real, fake) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("counts", [(24, 36), (200, 30), (2, 2)])
def test_fid_is_right_with_fewer_samples_than_features(counts):
    real, fake = two_sets(*counts, 768)
    a, b = ((x - x.mean(0)) / np.sqrt(len(x) - 1) for x in (real, fake))
    shift = real.mean(0) - fake.mean(0)
    expected = shift @ shift + (a**2).sum() + (b**2).sum() - 2 * scipy.linalg.svdvals(a @ b.T).sum()
    assert measured(fid, real, fake) == pytest.approx(expected, rel=1e-5)


def test_a_set_is_at_no_distance_from_itself():
    real, _ = two_sets(30, 2, 128)
    assert 0 <= measured(fid, real, real) < 1e-4
    assert measured(precision_and_recall, real, real) == (1, 1)


def test_a_collapsed_model_has_its_exact_fid_and_no_recall():
    real, _ = two_sets(40, 2, 128)
    collapsed = np.tile(real.mean(0), (30, 1))
    assert measured(fid, real, collapsed) == pytest.approx(real.var(0, ddof=1).sum(), rel=1e-5)
    assert measured(precision_and_recall, real, collapsed) == (1, 0)


@pytest.mark.parametrize("counts", [(50, 31), (2, 3)])
def test_kid_is_the_unbiased_mmd(counts, any_block_size):
    real, fake = two_sets(*counts, 768)

    def mean_kernel(xs, ys):
        return np.mean([(x @ y / 768 + 1) ** 3 for x in xs for y in ys if x is not y])

    xs, ys = list(real), list(fake)
    expected = mean_kernel(xs, xs) + mean_kernel(ys, ys) - 2 * mean_kernel(xs, ys)
    assert measured(kid, real, fake) == pytest.approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore:Metric `Kernel Inception Distance`")
def test_kid_is_what_torchmetrics_gives_for_one_whole_subset():
    real, fake = map(torch.from_numpy, two_sets(40, 40, 64))
    stock = KernelInceptionDistance(torch.nn.Identity(), subsets=1, subset_size=40)
    stock.update(real, real=True)
    stock.update(fake, real=False)
    assert kid(real, fake) == pytest.approx(stock.compute()[0].item(), rel=1e-9)


def test_precision_and_recall_agree_with_all_pairs(any_block_size):
    real, fake = two_sets(90, 61, 12)

    def share_inside(points, manifold):
        radii = np.sort(cdist(manifold, manifold))[:, 3]
        return (cdist(points, manifold) <= radii).any(axis=1).mean()

    expected = share_inside(fake, real), share_inside(real, fake)
    assert 0 < expected[0] < expected[1] < 1
    assert measured(precision_and_recall, real, fake) == pytest.approx(expected)

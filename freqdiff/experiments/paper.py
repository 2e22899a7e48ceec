"""The values that Jiralerspong et al. report, each a mean and its standard error over three seeds."""

import re

from freqdiff.data.bands import Band
from freqdiff.metrics.significance import Scores

SEEDS = 3
GAMMAS = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9

# Each line is one γl and holds FID, its standard error, KID and its standard error.
_TABLE_1 = {
    "MNIST": """
        0.2624 0.2184 7.90e-4 6.85e-4
        0.0432 0.0187 1.10e-4 5.24e-5
        0.0267 0.0029 6.40e-5 8.63e-6
        0.0224 0.0032 5.29e-5 8.15e-6
        0.0168 0.0010 0       0
        0.0253 0.0039 5.81e-5 7.63e-6
        0.0363 0.0075 9.14e-5 2.04e-5
        0.0512 0.0119 1.36e-4 3.60e-5
        0.3403 0.1513 9.74e-4 4.47e-4""",
    "CIFAR-10": """
        0.2648 0.0691 4.31e-4 1.30e-4
        0.2191 0.0223 3.86e-4 6.72e-5
        0.1506 0.0168 2.28e-4 3.34e-5
        0.1131 0.0079 1.64e-4 2.15e-5
        0.1055 0.0042 1e-4    0
        0.1131 0.0074 1.56e-4 1.95e-5
        0.1432 0.0203 2.19e-4 3.66e-5
        0.1898 0.0095 2.88e-4 1.85e-5
        0.3226 0.0660 5.31e-4 1.20e-4""",
    "DomainNet-Quickdraw": """
        0.5250 0.3907 1.46e-3 1.21e-3
        0.1843 0.0723 4.20e-4 2.15e-4
        0.1248 0.0375 2.70e-4 1.13e-4
        0.0799 0.0166 1e-4    0
        0.0875 0.0060 1.69e-4 1.61e-5
        0.1128 0.0174 2.57e-4 5.56e-5
        0.1353 0.0223 2.91e-4 6.08e-5
        0.2288 0.0737 5.85e-4 2.21e-4
        0.9827 0.4229 2.84e-3 1.29e-3""",
    "WikiArt": """
        0.2673 0.0273 4.31e-4 4.56e-5
        0.2048 0.0063 3.43e-4 1.27e-5
        0.1865 0.0181 2.86e-4 2.46e-5
        0.1597 0.0122 2.62e-4 3.23e-5
        0.1622 0.0133 2.53e-4 1.80e-5
        0.1348 0.0126 2e-4    0
        0.1561 0.0123 2.32e-4 2.46e-5
        0.2256 0.0096 3.86e-4 3.08e-5
        0.3250 0.0270 5.57e-4 3.22e-5""",
    "CelebA": """
        0.1555 0.0273 2.97e-4 6.93e-5
        0.1024 0.0045 1.85e-4 2.72e-6
        0.0838 0.0107 1.44e-4 1.89e-5
        0.0875 0.0020 1.49e-4 1.71e-6
        0.0863 0.0094 1e-4    0
        0.1068 0.0039 2.04e-4 1.07e-5
        0.0990 0.0082 1.84e-4 2.12e-5
        0.1053 0.0185 1.95e-4 4.34e-5
        0.2291 0.0605 4.86e-4 1.52e-4""",
}
_SPELLINGS = {
    "MNIST": r"^mnist",
    "CIFAR-10": r"cifar.?10(?!0)",
    "DomainNet-Quickdraw": r"quick.?draw",
    "WikiArt": r"wiki.?art",
    "CelebA": r"celeb.?a",
}

BANDS = tuple(Band(tenth / 10, (tenth + 1) / 10) for tenth in range(1, 9))
# Each line is one band on MNIST: FID and KID with their errors under white noise, then with the band omitted.
_TABLE_2 = """
    3.2273 8.50e-3 0.0114 3.13e-5  2.7572 3.56e-2 0.0095 1.47e-4
    3.6601 4.43e-3 0.0132 1.67e-5  3.0416 4.47e-2 0.0107 1.79e-4
    3.4771 4.79e-3 0.0125 1.89e-5  2.9952 3.35e-2 0.0106 1.23e-4
    3.4281 5.46e-3 0.0123 1.98e-5  2.9218 2.54e-2 0.0105 8.79e-5
    3.3638 6.31e-3 0.0121 2.32e-5  2.8267 2.81e-2 0.0102 9.32e-5
    3.2444 7.10e-3 0.0116 2.55e-5  2.7026 3.90e-2 0.0097 1.28e-4
    3.0442 6.32e-3 0.0109 2.29e-5  2.5469 6.39e-2 0.0091 2.00e-4
    3.4660 7.90e-3 0.0124 2.96e-5  2.5138 9.63e-2 0.0090 3.07e-4"""


def counterpart(dataset: str) -> str | None:
    """Return the paper's name for this data set, or None if the paper does not use it."""
    return next((name for name, pattern in _SPELLINGS.items() if re.search(pattern, dataset.lower())), None)


def table_1(name: str) -> dict[float, list[Scores]]:
    return dict(zip(GAMMAS, _estimates(_TABLE_1[name]), strict=True))


def table_2() -> dict[Band, list[Scores]]:
    return dict(zip(BANDS, _estimates(_TABLE_2), strict=True))


def _estimates(table: str) -> list[list[Scores]]:
    rows = [list(map(float, line.split())) for line in table.strip().splitlines()]
    return [[Scores(row[i], row[i + 1], SEEDS) for i in range(0, len(row), 2)] for row in rows]

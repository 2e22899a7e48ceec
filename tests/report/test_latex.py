import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from freqdiff.report.latex import latex_table
from freqdiff.training.protocol import ObjectiveProtocol
from tests.report.results import CANDIDATE, WIN, comparison, result_of
from tests.support import tiny_settings

LONG = "two_band:gamma_l=0.7123,dc_gain=1.234,gain=1.25,floor=0.05"
AWKWARD = 'my_set 100% $5 & #1 {a} ~^ <b> | "γ" café 猫\n\n\\input{missing}'
COLUMN = r"""\documentclass{article}
\usepackage{booktabs}
\setlength{\textwidth}{3.25in}
\pdfcompresslevel=0 \pdfobjcompresslevel=0
\begin{document}\input{first}\input{second}\end{document}
"""


def numbers(row):
    return [float(number) for number in re.findall(r"[-+]?\d[\d.]*", row.partition(" & ")[2])]


def test_the_table_gives_means_intervals_seeds_and_the_protocol(protocol, tmp_path):
    table = latex_table(result := result_of(protocol, tmp_path))
    *sides, change = table.partition("\\midrule\n")[2].splitlines()[:3]
    for row, logs in zip(sides, np.log(WIN).T, strict=True):
        interval = stats.t.interval(0.95, 3, logs.mean(), stats.sem(logs))
        assert numbers(row) == pytest.approx([*np.exp([logs.mean(), *interval]), 4], rel=1e-3)
    gap = result.duels[0].difference
    assert numbers(change) == pytest.approx([*100 * np.expm1([gap.estimate, gap.low, gap.high]), 4], abs=0.05)
    for fact in (
        "better",
        "mnist-5k at 32",
        protocol.budget,
        "against 32 test images",
        r"4 \% below and 2.5 \%",
    ):
        assert fact in table


@pytest.mark.skipif(
    not shutil.which("pdflatex"), reason="needs pdflatex and booktabs, which .ci/run installs"
)
def test_the_table_compiles_within_a_column_whatever_the_names(protocol, tmp_path):
    duels = [
        comparison([(123.4, 100.0), (144.4, 130.0)], (LONG, "white")),
        comparison([(None, 20.0), (None, 21.0), (None, None)], (CANDIDATE, LONG)),
    ]
    (tmp_path / "first.tex").write_text(latex_table(result_of(protocol, tmp_path, duels)))
    own = ObjectiveProtocol(AWKWARD, "", tiny_settings(), None)
    small = comparison(
        [(-1.234e-5, -2e-5), (-3.456e-5, -2.5e-5), (-2e-5, -2.2e-5), (None, 0)], metric="score"
    )
    (tmp_path / "second.tex").write_text(table := latex_table(result_of(own, tmp_path, [small])))
    assert r"$\gamma$'' caf\'{e} [U+732B]" in table

    (tmp_path / "paper.tex").write_text(COLUMN)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout, done.stdout
    assert b"/Type3" not in (tmp_path / "paper.pdf").read_bytes()

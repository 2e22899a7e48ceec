import pytest
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import InputError, TwoBand
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.grid import cycles_per_pixel
from freqdiff.tuning.space import builtin_space, read_space

SHIPPED = {family: builtin_space(family) for family in FAMILIES}


def on_a_photograph(space, height, width):
    return space.on((height, width), 1 / (cycles_per_pixel(height, width)[None] ** 2 + 1e-4))


@pytest.fixture
def space_of(tmp_path):
    def space_of(parameters, family="power_law"):
        (tmp_path / "space.yaml").write_text(f"family: {family}\nparameters: {{{parameters}}}\n")
        return read_space(tmp_path / "space.yaml")

    return space_of


@pytest.mark.parametrize("family", FAMILIES)
@given(point=st.lists(st.floats(0, 1), min_size=9), height=st.integers(28, 256), width=st.integers(28, 256))
def test_every_point_of_a_shipped_space_trains(family, point, height, width):
    space = on_a_photograph(SHIPPED[family], height, width)
    point = point[: len(space.searched)]
    operator = space.at(point)
    assert min(w.min() for w in operator.trainable(height, width).ends) > 0.01
    assert space.positions(operator) == pytest.approx(point, abs=0.01)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("side", [28, 256])
def test_the_corners_of_a_shipped_space_train(family, side):
    corners = on_a_photograph(SHIPPED[family], side, side).landmarks()
    assert all(w.min() > 0.01 for operator in corners for w in operator.trainable(side, side).ends)


def test_two_band_searches_gamma_and_one_shared_edge():
    operator = SHIPPED["two_band"].at([1, 0])
    assert operator == TwoBand(gamma_l=0.2, b_l=0.7, a_h=0.7)


def test_ranges_log_scales_choices_and_fixed_values(space_of):
    space = space_of("alpha: {choices: [1, -1, 0]}, floor: {low: 1e-3, high: 1e-1, log: true}, gain: 2")
    assert str(space.at([0, 0.5])) == "power_law:alpha=-1,gain=2,floor=0.01"
    assert space.at([1, 1]).alpha == 1


def test_a_narrow_range_is_not_rounded_away(space_of):
    space = space_of("alpha: {low: 0.50001, high: 0.50002}")
    assert len({space.at([step / 10]) for step in range(11)}) == 11


def test_the_order_of_lines_changes_nothing(space_of):
    a, b = "alpha: {low: 0, high: 1}", "gain: {low: 1, high: 2}"
    assert space_of(f"{a}, {b}").at([0, 1]) == space_of(f"{b}, {a}").at([0, 1])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("alpah: {low: 0, high: 1}", "did you mean 'alpha'"),
        ("alpha: {low: 0, hihg: 1}", "did you mean 'high'"),
        ("alpha: {low: 0}", "high is missing"),
        ("alpha: {low: 1, high: 0}", "must be below high"),
        ("alpha: {low: -1, high: 1, log: true}", "log scale needs low above 0"),
        ("alpha: [-1, 1]", "should be a number, {low"),
        ("alpha: {choices: []}", "at least 1 item"),
        ("alpha: 1", "nothing is searched"),
        ("gain: {low: 1, high: 2}", "needs a value for alpha"),
        ("alpha: 1, gain: {low: -1, high: 2}", "gain must be above 0"),
        ("alpha: {low: 0, high: 1}, gain: {same_as: alfa}", "did you mean 'alpha'"),
        ("alpha: 1, alpha: 2", "duplicate key"),
    ],
)
def test_a_bad_space_names_the_file_and_the_cause(space_of, parameters, message):
    with pytest.raises(InputError, match=f"space.yaml.*{message}"):
        space_of(parameters)


def test_a_space_with_silent_frequencies_is_refused(space_of):
    with pytest.raises(InputError, match=r"cannot train.*add floor"):
        space_of("a: 0, b: {low: 0.5, high: 1}", "band_pass").on((32, 32), None).check_trainable()

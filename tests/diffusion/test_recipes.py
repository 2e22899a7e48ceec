"""The contract that every entry of `RECIPES` must meet."""

import math

import pytest
import torch

from freqdiff import PowerLaw
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.recipes import EDM, RECIPES, Flow
from freqdiff.noise.schedule import Schedule


@pytest.mark.parametrize("name", RECIPES)
def test_the_answer_that_has_no_error_gives_back_the_clean_image(name):
    generator = torch.manual_seed(0)
    clean, noise = torch.randn(2, 40, 3, 4, 4, generator=generator, dtype=torch.float64)
    recipe = RECIPES[name]()
    process = Process(PowerLaw(-1), Spectrum.measure(clean.float()), recipe.schedule(), recipe)
    t = process.training_timesteps()[
        torch.randint(len(process.training_timesteps()), (40,), generator=generator)
    ]
    level = process.on("cpu", torch.float64).level(t)

    def error(answer):
        return recipe.error(lambda x, time: answer, clean, noise, level)

    # The error is affine in the network's answer, so one linear solve finds its zero.
    zero = torch.zeros_like(clean)
    slope = torch.autograd.functional.jacobian(error, zero, vectorize=True).reshape(zero.numel(), -1)
    perfect = torch.linalg.solve(slope, -error(zero).flatten()).view_as(clean)
    estimate = recipe.estimate(lambda x, time: perfect, clean + level.sigma * noise, level)
    torch.testing.assert_close(estimate, clean, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "schedule", "mean", "deviation"),
    [
        (EDM(), Schedule.edm(), -1.2, 1.2),
        (Flow(), Schedule.flow(), 0, 1),  # Under flow matching, ln σ is the logit of t.
        (Flow(), Schedule.flow(shift=3), math.log(3), 1),
    ],
)
def test_training_draws_the_published_noise_levels(recipe, schedule, mean, deviation):
    log_sigma = schedule.sigma[recipe.timesteps(schedule, range(1000))].log()
    assert (log_sigma.mean(), log_sigma.std()) == pytest.approx((mean, deviation), abs=0.01)
    assert log_sigma.max() > mean + 4 * deviation

"""What `eval.sampler=stock` requires: a model and data that an unmodified diffusers pipeline can sample."""

from collections.abc import Sequence

from freqdiff.diffusion.recipes import RECIPES
from freqdiff.diffusion.stock import STOCK, StockSampler
from freqdiff.errors import InputError
from freqdiff.settings.sections import Settings


def stock_sampler(settings: Settings, size: Sequence[int], pictures: bool = True) -> StockSampler | None:
    """Return the stock sampler if the settings ask for it, or raise if no pipeline could sample that way."""
    if settings.eval.sampler != STOCK:
        return None
    if obstacle := _obstacle_in_the_model(settings) or _obstacle_in_the_images(settings, size, pictures):
        raise _refusal(obstacle)
    from freqdiff.diffusion.diffusers_compat import build_scheduler, schedule_of

    sampler = StockSampler(build_scheduler(settings.own.scheduler_config, settings.recipe))
    steps, most = settings.eval.confirmation_steps, len(schedule_of(sampler.scheduler).alpha_bar)
    if steps > most:
        raise _refusal(f"takes at most the scheduler's {most} steps: lower eval.steps to {most // 2}")
    for count in settings.eval.steps, steps:
        sampler.check(count)
    if sampler.scales and size[0] != size[1]:
        name = type(sampler.scheduler).__name__
        raise _refusal(f"draws only square images with {name}: make data.size square")
    learned = (settings.own.unet_config or {}).get("time_embedding_type") == "learned"
    if learned and sampler.set_for(steps).timesteps.is_floating_point():
        raise _refusal(
            "gives this scheduler's fractional timesteps to a learned embedding: use DDIMScheduler"
        )
    return sampler


def _obstacle_in_the_model(settings: Settings) -> str | None:
    if not settings.stock_network:
        others = ", ".join(name for name, recipe in RECIPES.items() if recipe.stock)
        return f"has no scheduler for the {settings.recipe} recipe: use one of {others}"
    if settings.train.as_sampled:
        return "visits noise levels that train.as_sampled leaves untrained: train with that setting off"
    if settings.network.unshuffle > 1:
        return "gives the network whole pixels: train with network.unshuffle=1"
    if settings.band.omit:
        return "cannot leave out a band: train without --omit"
    return None


def _obstacle_in_the_images(settings: Settings, size: Sequence[int], pictures: bool) -> str | None:
    if not pictures:
        return "clamps its samples to the pixel range, and this data is values: use another sampler"
    if settings.own.network:
        return None
    config = settings.own.unet_config
    # A UNet2DModel has four levels by default.
    levels = len(settings.network.widths if config is None else config.get("block_out_channels", range(4)))
    if any(side % (multiple := 2 ** (levels - 1)) for side in size):
        return (
            f"does not pad images, and this U-Net cannot take {size[0]}×{size[1]}: "
            f"train with a data.size that is a multiple of {multiple}"
        )
    return None


def _refusal(obstacle: str) -> InputError:
    return InputError(f"eval.sampler=stock samples as a diffusers pipeline, which {obstacle}.")

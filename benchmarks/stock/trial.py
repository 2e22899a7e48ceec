"""Training and sampling with diffusers, after its `train_unconditional.py`."""

import itertools
import math

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

GPU_LOADER = {
    "num_workers": 4,
    "pin_memory": True,
    "persistent_workers": True,
    "multiprocessing_context": "fork",
}


def new_scheduler(recipe):
    return DDPMScheduler(beta_schedule=recipe.betas, prediction_type=recipe.prediction)


def new_unet(recipe):
    unet = UNet2DModel.from_config(recipe.unet)
    for name, weight in unet.named_parameters():
        if recipe.zero_init and ("conv_out" in name or "conv2" in name):
            torch.nn.init.zeros_(weight)
    return unet.to(recipe.device, memory_format=torch.channels_last)


class PowerLawNoise:
    def __init__(self, alpha, dc_gain, size, device):
        f = torch.fft.fftfreq(size, device=device)
        weights = torch.hypot(f[:, None], f).clamp(min=1 / size) ** alpha
        weights[0, 0] *= dc_gain
        self.weights = (weights / weights.square().mean().sqrt())[:, : size // 2 + 1]

    def like(self, images):
        return torch.fft.irfft2(torch.fft.rfft2(torch.randn_like(images)) * self.weights)


class Training:
    def __init__(self, recipe, images, noise):
        self.recipe, self.noise, self.scheduler = recipe, noise, new_scheduler(recipe)
        self.unet = new_unet(recipe)
        self.forward = (
            torch.compile(self.unet, mode=recipe.compile_mode) if recipe.compile_mode else self.unet
        )
        self.weights = list(self.unet.parameters())
        self.average = EMAModel(self.weights, use_ema_warmup=True, foreach=True)
        self.optimizer = torch.optim.AdamW(self.weights, recipe.lr, fused=True)
        self.rate = get_scheduler(
            recipe.lr_schedule,
            self.optimizer,
            num_warmup_steps=recipe.steps // 20,
            num_training_steps=recipe.steps,
        )
        workers = GPU_LOADER if recipe.on_gpu else {}
        loader = DataLoader(TensorDataset(images), recipe.batch, shuffle=True, drop_last=True, **workers)
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step(self):
        clean = next(self.batches)[0].to(self.recipe.device, non_blocking=True) / 127.5 - 1
        noise, t = self.noise.like(clean), torch.randint(1000, (len(clean),), device=clean.device)
        noisy = self.scheduler.add_noise(clean, noise, t).contiguous(memory_format=torch.channels_last)
        target = (
            noise if self.recipe.prediction == "epsilon" else self.scheduler.get_velocity(clean, noise, t)
        )
        with self.recipe.precision():
            loss = F.mse_loss(self.forward(noisy, t).sample.float(), target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.optimizer.step()
        self.rate.step()
        self.optimizer.zero_grad()
        self.average.step(self.weights)

    def run(self):
        """Train to the end, and return the averaged network."""
        for _ in range(self.recipe.steps):
            self.step()
        self.average.copy_to(self.weights)
        return self.unet.eval()


@torch.no_grad()
def sample(recipe, unet, noise, shape):
    scheduler = DPMSolverMultistepScheduler.from_config(
        new_scheduler(recipe).config,
        algorithm_type=recipe.solver,
        use_karras_sigmas=recipe.karras_sigmas,
        lambda_min_clipped=-math.log(recipe.highest_sigma),
        thresholding=True,  # It otherwise never clips, and a young network's samples blow up.
    )
    scheduler.register_to_config(sigma_max=min(recipe.highest_sigma, 80))  # for Karras's spacing
    drawn = []
    for batch in torch.empty(recipe.samples, *shape, device=recipe.device).split(
        1000 if recipe.on_gpu else 100
    ):
        scheduler.set_timesteps(recipe.sampler_steps, recipe.device)
        scheduler.set_begin_index(0)
        x = noise.like(batch)
        for t in scheduler.timesteps:
            with recipe.precision():
                predicted = unet(x.contiguous(memory_format=torch.channels_last), t).sample.float()
            fresh = noise.like(x) if recipe.solver.startswith("sde") else None
            x = scheduler.step(predicted, t, x, variance_noise=fresh).prev_sample
        drawn.append(((x + 1) * 127.5).round().clamp(0, 255).byte())
    return torch.cat(drawn)


def run_trial(recipe, images, judge, alpha, dc_gain, seed):
    torch.manual_seed(seed)
    noise = PowerLawNoise(alpha, dc_gain, images.shape[-1], recipe.device)
    return judge.score(sample(recipe, Training(recipe, images, noise).run(), noise, images.shape[1:]))

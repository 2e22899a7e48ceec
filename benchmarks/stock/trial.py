"""One trial from diffusers, timm and torchmetrics, after diffusers' `train_unconditional.py`."""

import copy
import itertools
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import timm
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

warnings.filterwarnings("ignore", "Metric `Kernel Inception Distance` will save")
GPU_LOADER = {
    "num_workers": 4,
    "pin_memory": True,
    "persistent_workers": True,
    "multiprocessing_context": "fork",
}
SCHEDULERS = {"ddim": DDIMScheduler, "dpm_solver": DPMSolverMultistepScheduler}


@dataclass(frozen=True)
class Recipe:
    unet: dict  # a UNet2DModel's config
    steps: int
    batch: int
    lr: float
    samples: int
    inception_weights: str
    inception_px: int
    sampler: str = "ddim"
    sampler_steps: int = 50
    evaluations: int = 1
    device: str = "cpu"
    channels_last: bool = False
    compile_mode: str | None = None

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def scoring_batch(self):
        return 500 if self.on_gpu else 50

    def precision(self):
        return torch.autocast(self.device, torch.bfloat16, enabled=self.on_gpu)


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
        self.recipe, self.noise, self.scheduler = recipe, noise, DDPMScheduler()
        self.unet = UNet2DModel.from_config(recipe.unet).to(recipe.device)
        if recipe.channels_last:
            self.unet.to(memory_format=torch.channels_last)
        self.forward = (
            torch.compile(self.unet, mode=recipe.compile_mode) if recipe.compile_mode else self.unet
        )
        self.average = EMAModel(self.unet.parameters(), use_ema_warmup=True, foreach=True)
        self.optimizer = torch.optim.AdamW(self.unet.parameters(), recipe.lr, fused=True)
        self.rate = get_cosine_schedule_with_warmup(self.optimizer, recipe.steps // 20, recipe.steps)
        workers = GPU_LOADER if recipe.on_gpu else {}
        loader = DataLoader(TensorDataset(images), recipe.batch, shuffle=True, drop_last=True, **workers)
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step(self):
        clean = next(self.batches)[0].to(self.recipe.device, non_blocking=True) / 127.5 - 1
        noise, t = self.noise.like(clean), torch.randint(1000, (len(clean),), device=clean.device)
        with self.recipe.precision():
            loss = F.mse_loss(
                self.forward(self.scheduler.add_noise(clean, noise, t), t).sample.float(), noise
            )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.unet.parameters(), 1.0)
        self.optimizer.step()
        self.rate.step()
        self.optimizer.zero_grad()
        self.average.step(self.unet.parameters())

    @contextmanager
    def averaged(self):
        self.average.store(self.unet.parameters())
        self.average.copy_to(self.unet.parameters())
        yield self.unet.eval()
        self.average.restore(self.unet.train().parameters())


class Inception(torch.nn.Module):
    num_features = 768

    def __init__(self, recipe):
        super().__init__()
        whole = timm.create_model("inception_v3")
        whole.load_state_dict(load_file(recipe.inception_weights), strict=False)
        names = [name for name, _ in whole.named_children()]
        self.blocks = torch.nn.Sequential(*list(whole.children())[: names.index("Mixed_6e") + 1]).eval()
        self.px = recipe.inception_px

    @torch.no_grad()
    def forward(self, pixels):
        x = F.interpolate(pixels / 127.5 - 1, self.px, mode="bilinear", antialias=True)
        return self.blocks(x.expand(-1, 3, -1, -1)).mean(dim=(2, 3))


class Features(torch.nn.Identity):
    """Lets FID and KID share one pass through Inception."""

    num_features = Inception.num_features


class Judge:
    """Holds the real images' statistics, so that a search computes them once."""

    def __init__(self, recipe, real):
        self.recipe, self.inception = recipe, Inception(recipe).to(recipe.device)
        subset = min(1000, recipe.samples, len(real)) // 2
        self.metrics = {
            "fid": FrechetInceptionDistance(Features()).to(recipe.device),
            "kid": KernelInceptionDistance(Features(), subsets=10, subset_size=subset).to(recipe.device),
        }
        self._update(self.metrics, real, real=True)

    def score(self, images):
        metrics = copy.deepcopy(self.metrics)
        self._update(metrics, images, real=False)
        return {"fid": float(metrics["fid"].compute()), "kid": float(metrics["kid"].compute()[0])}

    def _update(self, metrics, images, real):
        for batch in images.split(self.recipe.scoring_batch):
            features = self.inception(batch.to(self.recipe.device))
            for metric in metrics.values():
                metric.update(features, real=real)


@torch.no_grad()
def sample(recipe, unet, noise, shape):
    scheduler, drawn = SCHEDULERS[recipe.sampler].from_config(DDPMScheduler().config), []
    if recipe.sampler == "dpm_solver":  # which otherwise never clips, and a young network's samples blow up
        scheduler.register_to_config(thresholding=True)
    for batch in torch.empty(recipe.samples, *shape, device=recipe.device).split(recipe.scoring_batch):
        scheduler.set_timesteps(recipe.sampler_steps, recipe.device)
        x = noise.like(batch)
        for t in scheduler.timesteps:
            with recipe.precision():
                predicted = unet(x, t).sample.float()
            x = scheduler.step(predicted, t, x).prev_sample
        drawn.append(((x + 1) * 127.5).round().clamp(0, 255).byte())
    return torch.cat(drawn)


def run_trial(recipe, images, judge, alpha, dc_gain, seed):
    """Yields the scores of each evaluation."""
    torch.manual_seed(seed)
    noise = PowerLawNoise(alpha, dc_gain, images.shape[-1], recipe.device)
    training = Training(recipe, images, noise)
    for _ in range(recipe.evaluations):
        for _ in range(recipe.steps // recipe.evaluations):
            training.step()
        with training.averaged() as unet:
            yield judge.score(sample(recipe, unet, noise, images.shape[1:]))

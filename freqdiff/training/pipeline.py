"""A trained model as a diffusers pipeline, which samples with the noise that it was trained on."""

import json
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, DiffusionPipeline, ImagePipelineOutput, UNet2DModel
from safetensors.torch import load, save

from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.configs import build_scheduler
from freqdiff.diffusion.network import Denoiser
from freqdiff.errors import InputError
from freqdiff.files import folder_atomically, require_empty, stamp, unstamped
from freqdiff.noise.forms import OPERATOR_FILE, operator_from_json, operator_json, write_operator
from freqdiff.settings.sections import Settings
from freqdiff.training.grid import viewable
from freqdiff.training.model import Model

FORMAT = "pipeline", 2
LOADER = '''"""Load this folder with DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)."""

import freqdiff


class FreqdiffPipeline(freqdiff.ShapedNoisePipeline):
    pass
'''


class ShapedNoisePipeline(DiffusionPipeline):
    """Called like `DDPMPipeline`, which would start from white noise and add more of it."""

    def __init__(self, unet: UNet2DModel, scheduler: DDPMScheduler, process: str = "") -> None:
        """`process` is JSON, and part of the config so that `save_pretrained` keeps it."""
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)
        self.register_to_config(process=process)

    def __call__(
        self,
        batch_size: int = 1,
        generator: torch.Generator | None = None,
        num_inference_steps: int | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
    ) -> Any:
        """`np` and `pt` give pictures on [0, 1], as diffusers does, and other data in its original units."""
        about = unstamped(json.loads(self.config.process), "the pipeline's process", *FORMAT)
        settings = Settings.checked(about["settings"], "the pipeline's settings")
        network = Denoiser(self.unet, settings.network.unshuffle)
        spectrum = Spectrum(**load(b64decode(about["spectrum"])))
        model = Model.of(network, operator_from_json(about["operator"]), spectrum, settings, about)
        if model.units and output_type == "pil":
            raise InputError('this model draws values, not pictures: pass output_type="np" or "pt".')
        if isinstance(generator, list):
            raise InputError("give this pipeline one generator for the batch, not one for each image.")
        seed = torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu")
        steps = num_inference_steps or settings.eval.confirmation_steps
        images = torch.cat([model.images(signal) for signal in model.batches(batch_size, int(seed), steps)])
        if output_type == "pil":
            result: Any = viewable(images)
        else:
            result = images if model.units else images / 255
            result = result if output_type == "pt" else result.permute(0, 2, 3, 1).numpy()
        return ImagePipelineOutput(images=result) if return_dict else (result,)


def export_model(model: Model, out: Path) -> None:
    require_empty(out)
    process = {
        "operator": operator_json(model.process.operator),
        "settings": model.settings.model_dump(mode="json", exclude={"run"}),
        "units": model.units and model.units.as_json(),
        "spectrum": b64encode(save(vars(model.process.spectrum))).decode(),
    }
    network: Any = model.network
    unet, size = network.unet.to(memory_format=torch.contiguous_format), model.process.spectrum.mean.shape[1:]
    unet.register_to_config(sample_size=[side // network.unshuffle for side in size])
    scheduler = build_scheduler(model.settings.own.scheduler_config)
    with folder_atomically(out) as draft:
        ShapedNoisePipeline(unet, scheduler, json.dumps(stamp(*FORMAT, process))).save_pretrained(draft)
        index = json.loads((draft / "model_index.json").read_bytes()) | {
            "_class_name": ["pipeline", "FreqdiffPipeline"]
        }
        (draft / "model_index.json").write_text(json.dumps(index, indent=2))
        (draft / "pipeline.py").write_text(LOADER)
        write_operator(model.process.operator, draft / OPERATOR_FILE)

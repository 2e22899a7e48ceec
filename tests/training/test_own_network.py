import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load
from torch._dynamo.testing import CompileCounterWithBackend

import freqdiff
from freqdiff import InputError
from freqdiff.settings.presets import from_preset
from freqdiff.training.card import compile_problem
from freqdiff.training.model import as_safetensors, new_network
from freqdiff.training.muon import Muon
from tests.manual import run_commands, shrink_quick
from tests.support import as_json, example, refusal
from tests.training.trainers import AWKWARD, CPU, compile_with, copy_of_state, losses, new_trainer

PAGE = "how-to/own-network.md"
TEMPLATE = """
import torch
from torch import nn

class Net(nn.Conv2d):
    def forward(self, x, t):
        y = super().forward(x)
        return {answer}

def build(shape, classes):
    return {network}
"""


def write_network(answer="y", network="Net(1, 1, 1)", path="my.py"):
    Path(path).write_text(TEMPLATE.format(answer=answer, network=network))
    return f"{path}:build"


@pytest.fixture
def quick(workplace, monkeypatch):
    shrink_quick(monkeypatch)
    return workplace


def test_the_manuals_transformer_is_searched_trained_and_sampled(quick):
    Path("dit.py").write_text(example(PAGE, "python", 0))
    Path("dit.yaml").write_text(example(PAGE, "yaml", 0).replace("700", "3"))
    run_commands(PAGE, 0)
    run_commands(PAGE, 1)
    assert {run.role for run in quick} == {"trial", "confirm"}
    [report] = Path("freqdiff-runs").glob("searches/*/report")
    assert (report / "dit.py").read_text() == Path("dit.py").read_text()
    assert "network: dit.py:build" in (report / "settings.yaml").read_text()
    assert torch.equal(freqdiff.load_images("samples"), freqdiff.load_images("more"))
    with pytest.raises(InputError, match="this model has your own network"):
        freqdiff.export_pipeline("model", "pipeline")


def test_a_diffusers_transformer_trains_with_labels_and_is_continued(quick):
    Path("dit.py").write_text(example(PAGE, "python", 1))
    settings = {"data.labels": True, "eval.guidance": 2, "train.steps": 2}
    freqdiff.train("mnist-5k", "white", "model", network="dit.py:build", recipe="spectral", settings=settings)
    Path("dit.py").unlink()
    freqdiff.train("mnist-5k", out="longer", continue_from="model")
    assert not torch.equal(*(freqdiff.sample("longer", 2, label=label) for label in (0, 9)))


def test_each_kind_of_parameter_and_buffer_is_trained_as_it_should_be():
    trainer = new_trainer(own__network=AWKWARD, data__labels=True)
    before = copy_of_state(trainer)
    losses(trainer, 3)
    after, module = trainer.state(), trainer.network.module
    for kind in "network", "average":
        names = [name for name in before if name.startswith(kind)]
        still = {name.split(".")[1] for name in names if torch.equal(before[name], after[name])}
        assert still == {"frozen", "unused"}
    torch.testing.assert_close(
        dict(trainer.ema.network.named_buffers()), dict(trainer.network.named_buffers())
    )
    [muon] = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Muon)]
    matrices = {weight for group in muon.param_groups for weight in group["params"]}
    assert matrices == {layer.weight for layer in (module.first, module.middle, module.unused, module.last)}


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_resumed_training_equals_uninterrupted(optimizer):
    changes = {"own__network": AWKWARD, "data__labels": True, "train__flip": True}
    whole, resumed = (new_trainer(**changes, train__optimizer=optimizer) for _ in range(2))
    losses(whole, 3)
    resumed.restore(load(as_safetensors(whole.state())))
    assert losses(resumed, 3) == losses(whole, 3)
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)


def test_initial_weights_follow_the_seed_where_the_file_does_not_exist(tmp_path):
    shutil.copy(AWKWARD.partition(":")[0], file := tmp_path / "my.py")
    here = new_trainer(own__network=f"{file}:Awkward", seed=1)
    file.unlink()
    random.seed(1)  # Another process has other global generators.
    np.random.seed(1)
    settings, blueprint = pickle.loads(pickle.dumps((here.ema.settings, here.blueprint)))
    same, other = (new_network(settings, (3, 8, 8), CPU, seed, blueprint) for seed in (1, 2))
    torch.testing.assert_close(same.state_dict(), here.network.state_dict(), rtol=0, atol=0)
    assert same.module.gain != other.module.gain
    assert not torch.equal(same.module.position, other.module.position)


def test_a_network_that_the_file_keeps_is_not_trained_from_one_trial_to_the_next(tmp_path):
    network = write_network(network="KEPT\nKEPT = Net(3, 3, 1, bias=False)", path=tmp_path / "my.py")
    assert losses(new_trainer(own__network=network), 2) == losses(new_trainer(own__network=network), 2)


def test_compiled_code_is_checked_without_the_networks_random_draws(monkeypatch):
    def other_draws(graph, inputs):
        compiled = CompileCounterWithBackend("aot_eager")(graph, inputs)
        return lambda *values: (torch.rand(1), compiled(*values))[1]

    compile_with(monkeypatch, other_draws)
    assert compile_problem(lambda on: new_trainer(own__network=AWKWARD, run__compile=on)) is None


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    changes = {"train__batch": 8, "run__workers": 2, "run__micro_batches": 2}
    losses(trainer := new_trainer(own__network=AWKWARD, data__labels=True, **changes), 3)
    trainer.share_buffers()
    torch.save(trainer.ema.network.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_workers_end_with_one_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    torch.testing.assert_close(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"network": "Net(1, 2, 1)"}, ", 32, 32), not (2, 2, 32, 32)"),
        ({"answer": "y, t"}, "not a tuple"),
        ({"answer": "y + t"}, "my.py:build failed at line 8: RuntimeError"),
        ({"answer": "y.view(2, 1, 32, 32)"}, "failed at line 8"),
        ({"answer": "y.detach()"}, "does not require grad"),
        ({"answer": "y / 0"}, "not finite"),
        ({"network": "1 / 0"}, "failed at line 11: ZeroDivisionError"),
        ({"network": "None"}, "should return a torch.nn.Module"),
        ({"network": "nn.Identity()"}, "no parameter to train"),
        ({"network": "Net(1, 1, 1).half()"}, "keep trained weights in float32"),
        ({"network": "nn.LazyLinear(1)"}, "call it once"),
    ],
)
def test_an_unfit_network_is_refused_before_any_trial_or_download(quick, capsys, code, message):
    search = "search", "--network", write_network(**code), "--dataset"
    assert message in refusal(capsys, *search, "mnist-5k")
    assert message in refusal(capsys, *search, "fashion-mnist", "--dry-run")
    assert not Path("freqdiff-runs/searches").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"network": "my.py"}, "as in my.py:fn"),
        ({"network": torch.nn.Identity()}, "as in my.py:fn"),
        ({"network": "my.py:built"}, "did you mean 'build'"),
        ({"unet": {"layers_per_block": 1}}, "drop --unet"),
        ({"settings": {"network.unshuffle": 4}}, "--network replaces it"),
        ({"settings": {"data.labels": True}}, "called with x, t and labels up to 10"),
    ],
)
def test_bad_options_are_refused(quick, keywords, message):
    with pytest.raises(InputError, match=message):
        freqdiff.search("mnist-5k", dry_run=True, **{"network": write_network()} | keywords)


def test_a_preset_trains_it_cautiously():
    train = from_preset("quick", {"own.network": "my.py:fn"}).train
    assert (train.optimizer, train.lr, train.as_sampled) == ("adam", 5e-4, False)


def test_the_source_identifies_the_network_wherever_it_lies(quick):
    train = "train", "--dataset", "mnist-5k", "--operator", "white", "--out", "model", "--network"
    first = as_json(*train, write_network())
    Path("moved").mkdir()
    assert as_json(*train, write_network(path="moved/my.py")) == first
    with pytest.raises(InputError, match="other settings"):
        freqdiff.train("mnist-5k", "white", "model", network=write_network("2 * y"))


def test_a_model_runs_only_code_that_the_user_has_named(quick, tmp_path, capsys):
    freqdiff.train("mnist-5k", "white", "model", network=write_network())
    expected = freqdiff.sample("model", 2)
    write_network("-y")
    assert torch.equal(freqdiff.sample("model", 2), expected)
    assert not torch.equal(freqdiff.sample("model", 2, network="my.py:build"), expected)
    assert "differs from" in capsys.readouterr().err

    # The downloaded model names its own file, and that file leaves a mark when it runs.
    shutil.copytree("model", "theirs")
    Path("theirs/network.py").write_text(Path("model/network.py").read_text() + "open('ran', 'w').close()")
    about = json.loads(Path("theirs/model.json").read_text())
    about["settings"]["own"]["network"] = f"{tmp_path}/theirs/network.py:build"
    Path("theirs/model.json").write_text(json.dumps(about))
    for command in (
        "sample theirs -n 1 --out samples",
        "evaluate theirs --dataset mnist-5k",
        "train --continue-from theirs --dataset mnist-5k --out longer",
    ):
        assert "pass --network theirs/network.py:build" in refusal(capsys, *command.split())
    assert not Path("ran").exists()
    assert torch.equal(freqdiff.sample("theirs", 2, network="theirs/network.py:build"), expected)
    assert torch.equal(freqdiff.sample("theirs", 2), expected)
    assert Path("ran").exists()

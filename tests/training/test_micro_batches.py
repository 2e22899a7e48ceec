import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.training.trainers import copy_of_state, gradient, losses, new_trainer


def batch_sizes_seen_by(network):
    sizes = []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


@pytest.mark.parametrize(("count", "sizes"), [(2, [4, 3]), (5, [2, 2, 1, 1, 1]), (7, [1] * 7), (9, [1] * 7)])
def test_parts_give_the_loss_and_gradient_of_the_whole_batch(count, sizes):
    whole, split = new_trainer(train__batch=7), new_trainer(train__batch=7, run__micro_batches=count)
    losses(whole, 3)
    split.restore(copy_of_state(whole))
    seen = batch_sizes_seen_by(split.network)
    torch.testing.assert_close(split.step(), whole.step())
    torch.testing.assert_close(gradient(split), gradient(whole))
    assert seen == sizes


def test_sampling_in_parts_draws_the_same_samples():
    whole, split = new_trainer(), new_trainer(run__micro_batches=3)
    losses(whole, 3)
    split.restore(copy_of_state(whole))
    seen = batch_sizes_seen_by(split.ema.network)
    drawn = [torch.cat(list(trainer.ema.batches(8, 0, 3))) for trainer in (split, whole)]
    torch.testing.assert_close(*drawn, rtol=0, atol=1e-3)
    assert seen == [3, 3, 2] * 3


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    trainer, exchanges = new_trainer(train__batch=6, run__workers=2, run__micro_batches=2), []

    def count(group, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(group, bucket)

    trainer.wrapped.register_comm_hook(None, count)
    losses(trainer, 2)
    torch.save((gradient(trainer), exchanges.count(0)), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_workers_exchange_gradients_once_a_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    losses(alone := new_trainer(train__batch=6), 2)
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    for rank in 0, 1:
        found, exchanges = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found, gradient(alone), rtol=0, atol=1e-4)
        assert exchanges == 2

"""The actor that keeps a Ray Train job alive in each slot, and hands work to its workers.

A Train job takes many seconds to start, and its workers must import torch and compile the network. So each
job runs a loop that takes one trial after another. Work and its results pass through here as bytes, which
spares this actor and Tune's from importing torch.
"""

import asyncio
import os
import time
import traceback
import uuid
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

MOST_SLOTS = 1000
SECONDS_BETWEEN_DEALS = 0.5
SECONDS_TO_WAIT_FOR_A_FREE_CARD = 30
IDLE_SECONDS_ON_A_CLUSTER = 60  # After this a worker ends, so that the autoscaler can give up its machine.
TRAIN_SWITCHES = {
    # Train would otherwise withdraw its request for a machine every minute. The driver limits the wait.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(30 * 24 * 3600),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # It costs a process, and lost trials resume anyway.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    # A user's objective keeps its own printing and logging.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
}


@dataclass(frozen=True)
class SlotSize:
    workers: int
    resources: dict[str, float]  # for each worker


@dataclass
class Work:
    task: list[ray.ObjectRef]  # In a list, Ray passes the reference on without fetching the task.
    run: bytes | None  # Without a run, the task is a function to call.
    ending: asyncio.Future[bytes | None]  # None if the worker died


@dataclass(eq=False)
class Slot:
    size: SlotSize
    inboxes: list[asyncio.Queue[Any]]  # one for each worker
    since: float = field(default_factory=time.monotonic)  # when it was started, or last became free
    card: str | None = None  # None until its workers are up
    work: Work | None = None

    def send(self, message: Any) -> None:
        for inbox in self.inboxes:
            inbox.put_nowait(message)


def choose_slot(slots: list[Slot], now: float) -> Slot | None:
    """Return the free slot on the least busy card, or None if there is none or a better one is due.

    Ray fills one card with workers before it uses the next, so the work is spread here.
    """
    load = Counter(slot.card for slot in slots if slot.work)
    free = [slot for slot in slots if slot.card and not slot.work]
    # Among equals the slot used last is warm, and choosing it lets the others fall idle.
    best = min(free, key=lambda slot: (load[slot.card], -slot.since), default=None)
    due = any(not slot.card and now - slot.since < SECONDS_TO_WAIT_FOR_A_FREE_CARD for slot in slots)
    return None if best and load[best.card] and due else best


class Dispatcher:
    def __init__(self, scratch: str, on_cluster: bool) -> None:
        os.environ.update(TRAIN_SWITCHES)
        self.scratch, self.on_cluster = scratch, on_cluster
        self.size, self.wanted = SlotSize(1, {}), 0
        self.slots: dict[str, Slot] = {}
        self.waiting: deque[Work] = deque()
        self.reports: list[bytes] = []
        self.threads = ThreadPoolExecutor(MOST_SLOTS)
        self.ticking = asyncio.ensure_future(self._tick())

    # The driver calls these.

    async def start(self, size: SlotSize, count: int) -> None:
        """Start slots until there are `count` of this size, and end those of another."""
        self.size, self.wanted = size, count
        for name in [name for name, slot in self.slots.items() if slot.size != size]:
            self.slots.pop(name).send(None)
        self._top_up()

    async def perform(self, task: list[ray.ObjectRef], run: bytes | None) -> bytes | None:
        self.waiting.append(work := Work(task, run, asyncio.Future()))
        self._deal()
        return await work.ending

    async def take_reports(self) -> list[bytes]:
        reports, self.reports = self.reports, []
        return reports

    # The workers call these.

    async def take(self, name: str, rank: int, card: str) -> tuple[list[ray.ObjectRef], bytes | None] | None:
        """Return a worker's next task and run, or None if it should end."""
        if not (slot := self.slots.get(name)):
            return None
        if rank == 0 and not slot.card:
            slot.card, slot.since = card, time.monotonic()
            self._deal()
        return await slot.inboxes[rank].get()

    async def report(self, report: bytes) -> None:
        self.reports.append(report)

    async def finish(self, name: str, ending: bytes | None, last: bool) -> None:
        """End the slot's work. If that was its `last`, the slot is given no more."""
        if not (slot := self.slots.get(name)):
            return
        if last:
            self.slots.pop(name).send(None)
        if slot.work:
            slot.work.ending.set_result(ending)
        slot.work, slot.since = None, time.monotonic()
        self._deal()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_DEALS)
            self._deal()
            for name, slot in list(self.slots.items()) if self.on_cluster else []:
                if slot.card and not slot.work and time.monotonic() - slot.since > IDLE_SECONDS_ON_A_CLUSTER:
                    self.slots.pop(name).send(None)

    def _deal(self) -> None:
        while self.waiting and (slot := choose_slot(list(self.slots.values()), time.monotonic())):
            slot.work = work = self.waiting.popleft()
            slot.send((work.task, work.run))
        if self.waiting:
            self._top_up()

    def _top_up(self) -> None:
        loop, actor = asyncio.get_running_loop(), ray.get_runtime_context().current_actor
        for _ in range(self.wanted - len(self.slots)):
            name = uuid.uuid4().hex[:8]
            self.slots[name] = Slot(self.size, [asyncio.Queue() for _ in range(self.size.workers)])
            self.threads.submit(self._fit, name, self.size, actor).add_done_callback(
                partial(lambda name, _: asyncio.run_coroutine_threadsafe(self._lose(name), loop), name)
            )

    async def _lose(self, name: str) -> None:
        # A slot that never came up takes the oldest work with it, or the driver would wait for ever.
        if (slot := self.slots.get(name)) and not slot.card and self.waiting:
            slot.work = self.waiting.popleft()
        await self.finish(name, None, last=True)

    def _fit(self, name: str, size: SlotSize, actor: Any) -> None:
        from ray.train import BackendConfig, FailureConfig, RunConfig, ScalingConfig

        from freqdiff.runtime.ray_compat import lean_trainer

        backend = BackendConfig()  # A single worker needs no process group.
        if size.workers > 1:
            from freqdiff.runtime.worker import process_group

            meeting_file = None if self.on_cluster else f"{self.scratch}/{name}.meeting"
            backend = process_group("GPU" in size.resources, meeting_file)
        try:
            lean_trainer(
                partial(_serve, actor, name),
                backend_config=backend,
                scaling_config=ScalingConfig(
                    num_workers=size.workers,
                    use_gpu="GPU" in size.resources,
                    resources_per_worker=size.resources,
                ),
                run_config=RunConfig(
                    name, self.scratch, failure_config=FailureConfig(controller_failure_limit=0)
                ),
            ).fit()
        except Exception:
            traceback.print_exc()


def tune_trial(config: dict[str, Any], dispatcher: Any, task: list[ray.ObjectRef]) -> None:
    """Tune's trainable, which has a Train worker perform the run."""
    from ray import tune

    tune.report({"ending": ray.get(dispatcher.perform.remote(task, config["run"]))})


def _serve(dispatcher: Any, slot: str) -> None:
    from freqdiff.system import collect_garbage_rarely

    collect_garbage_rarely()
    from freqdiff.runtime.worker import serve

    serve(dispatcher, slot)

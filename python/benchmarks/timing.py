"""Runs a driver's calls eagerly or from a CUDA graph, and times or profiles them."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from driver import Driver
from torch import Tensor
from torch.profiler import ProfilerActivity

WARM_UP = 3


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@dataclass(frozen=True)
class Runner:
    """`prepare` makes the input of `call` from a batch's row numbers, and is not timed."""

    prepare: Callable[[Tensor], Any]
    call: Callable[[Any], Any]
    context: Callable[[], AbstractContextManager[None]] = nullcontext

    def after(self, change: Callable[[Tensor], Tensor]) -> "Runner":
        return replace(self, prepare=lambda rows: self.prepare(change(rows)))

    def loop(self, batches: Sequence[Tensor]) -> float:
        """Microseconds a call, until the device has finished them all."""
        inputs = [*map(self.prepare, batches)]
        with self.context():
            wait()
            start = time.perf_counter()
            for each in inputs:
                self.call(each)
            wait()
            return (time.perf_counter() - start) / len(inputs) * 1e6

    def enqueue(self, batches: Sequence[Tensor]) -> float:
        """The host's microseconds in a call, which finds the device idle."""
        times = []
        with self.context():
            for each in [*map(self.prepare, batches)]:
                wait()
                start = time.perf_counter()
                self.call(each)
                times.append((time.perf_counter() - start) * 1e6)
        return statistics.median(times)

    def profile(self, batches: Sequence[Tensor], on_gpu: bool) -> list[tuple[str, float, float]]:
        """Each kernel's name, launches a call and microseconds a call. On the CPU, operators."""
        inputs = [*map(self.prepare, batches)]
        activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
        wait()
        with self.context(), torch.profiler.profile(activities=[activity]) as profiler:
            for each in inputs:
                self.call(each)
            wait()
        launches, times = Counter[str](), Counter[str]()
        for event in profiler.events():
            if event.device_type.name == activity.name and not event.is_user_annotation:
                name = re.sub(r"^void |\(anonymous namespace\)::|emberkv::", "", event.name)[:120]
                launches[name] += 1
                times[name] += event.device_time if on_gpu else event.self_cpu_time_total
        count = len(inputs)
        return [(name, launches[name] / count, us / count) for name, us in times.most_common()]


def eager(driver: Driver, training: bool = True) -> Runner:
    def prepare(rows: Tensor) -> Any:
        return driver.batch(driver.ids(rows))

    if training:
        return Runner(prepare, driver.step)
    return Runner(prepare, driver.forward, driver.evaluating)


def graphed(driver: Driver, training: bool = True) -> Runner:
    ids = driver.ids(driver.work.draw())
    return replayed(eager(driver, training), ids, driver.batch).after(driver.ids)


def replayed(runner: Runner, ids: Tensor, batch_of: Callable[[Tensor], Any]) -> Runner:
    """A call copies fresh ids to `ids`, and replays a graph of the runner's call on their batch."""
    batch, graph, stream = batch_of(ids), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    wait()
    with runner.context(), torch.cuda.stream(stream):
        for _ in range(WARM_UP):
            runner.call(batch)
        wait()
        with torch.cuda.graph(graph, stream=stream):
            runner.call(batch)

    def replay(fresh: Tensor) -> None:
        ids.copy_(fresh)
        graph.replay()

    return Runner(lambda fresh: fresh, replay)

"""Measures one case of the training benchmark on all systems, which are resident together."""

import gc
import statistics
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import on_emberkv
import on_torch
import torch
from driver import Driver, WrongResultError, check_close
from timing import WARM_UP, Runner, eager, graphed
from torch import Tensor
from workload import CASES, Workload

NEW_IDS = "EmberKV, a tenth of the ids new"


@dataclass(frozen=True)
class Settings:
    device: str
    systems: tuple[str, ...]
    shrink: int
    steps: int
    rounds: int
    profile: bool


class Measurement:
    """Whatever fails is left out of `result`, and named in its "errors"."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        self._case = CASES[name].shrunk(settings.shrink)
        self._on_gpu = settings.device != "cpu"
        self._compared: list[Driver] = []
        self._others: list[Driver] = []  # More ways to call EmberKV.
        self.result: dict[str, Any] = {"times": {}, "memory": {}, "profiles": {}, "errors": {}}

    def run(self) -> None:
        with self._attempt("the case"):
            self._work = Workload(self._case, torch.device(self._settings.device))
            self._build()
            if self._settings.profile:
                return self._profile()
            self._time_all()

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            self.result["errors"][what] = f"{type(error).__name__}: {first_line}"
            print(f"{self._name}: {what} failed\n{traceback.format_exc()}", file=sys.stderr)

    def _draw(self, count: int) -> list[Tensor]:
        return [self._work.draw() for _ in range(count)]

    def _build(self) -> None:
        work, systems = self._work, self._settings.systems
        rows = work.draw()
        first_step = rows, *work.around_first_step(rows)
        if "emberkv" in systems:
            with self._attempt("EmberKV"):
                self._build_emberkv(first_step)
        if "fbgemm" in systems:
            with self._attempt("FBGEMM"):
                self._build_fbgemm(first_step)
        if "torch" in systems and on_torch.can_run(self._case):
            with self._attempt(on_torch.SparseBag.name):
                self._admit(on_torch.SparseBag(work), first_step)

    def _build_emberkv(self, first_step: tuple[Tensor, ...]) -> None:
        work, module = self._work, on_emberkv.build(self._work)
        empty = self._allocated()
        on_emberkv.fill(work, module)
        self.result["left_by_filling_mib"] = (self._allocated() - empty) / 2**20
        flat = on_emberkv.Flat(work, module)
        self._admit(flat, first_step)

        others: list[Driver] = []
        if "scaler" in self._case.extras:
            others.append(on_emberkv.Scaled(work, module))
        if "dictionary" in self._case.extras:
            others += [on_emberkv.Dictionary(work, module, offsets) for offsets in (True, False)]
        if "store" in self._case.extras:
            with self._attempt(on_emberkv.Stored.name):
                (stored := on_emberkv.Stored(work)).check_first_step(*first_step)
                self._others.append(stored)
        for driver in others:
            with self._attempt(driver.name):
                rows = work.draw()
                check_close("the output", driver.read(rows), flat.read(rows))
                self._check_trains(driver, eager(driver))
                self._others.append(driver)

    def _build_fbgemm(self, first_step: tuple[Tensor, ...]) -> None:
        import on_fbgemm

        if not on_fbgemm.can_run(work := self._work):
            return
        module = on_fbgemm.build(work)
        for variant in on_fbgemm.variants(work):
            with self._attempt(", ".join(("FBGEMM", *variant))):
                on_fbgemm.fill(work, module)
                self._admit(on_fbgemm.Variant(work, module, *variant), first_step)

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated() if self._on_gpu else 0

    def _admit(self, driver: Driver, first_step: tuple[Tensor, ...]) -> None:
        tables = self._allocated()
        driver.check_first_step(*first_step)
        runner = eager(driver)
        runner.loop(self._draw(WARM_UP))
        if self._on_gpu and "memory" in self._case.extras:
            kept = self._allocated() - tables
            batch = runner.prepare(self._work.draw())
            torch.cuda.reset_peak_memory_stats()
            idle = self._allocated()
            runner.call(batch)
            peak = kept + torch.cuda.max_memory_allocated() - idle
            self.result["memory"][driver.name] = peak / 2**20
        self._compared.append(driver)

    def _check_trains(self, driver: Driver, runner: Runner) -> None:
        """A graph that lacks the update, or a step that a scaler skips, would look fast."""
        rows = self._work.draw()
        before = driver.read(rows)
        runner.loop([rows])
        after = driver.read(rows)
        if not after.isfinite().all() or (after != before).any(dim=1).float().mean() < 0.99:
            raise WrongResultError("a step has not trained all of its rows")

    def _time_all(self) -> None:
        evaluated = self._compared if "evaluation" in self._case.extras else []
        steps = {"eager": {each.name: eager(each) for each in self._compared + self._others}}
        self._time("step, eager", steps["eager"])
        self._time("evaluation, eager", {each.name: eager(each, False) for each in evaluated})

        # A failed capture can spoil what follows it.
        if self._on_gpu:
            scaled = [each for each in self._others if isinstance(each, on_emberkv.Scaled)]
            steps["graph"] = self._capture(self._compared + scaled, training=True)
            self._time("step, graph", steps["graph"])
            self._time("evaluation, graph", self._capture(evaluated, training=False))

        # New ids evict resident ones.
        for mode, runners in steps.items():
            resident = runners.get(on_emberkv.Flat.name)
            if resident and "new ids" in self._case.extras:
                mixed = resident.after(self._work.with_new_ids)
                pair = {on_emberkv.Flat.name: resident, NEW_IDS: mixed}
                self._time(f"new ids, {mode}", pair, restore=resident)

    def _capture(self, drivers: list[Driver], training: bool) -> dict[str, Runner]:
        runners = {}
        for driver in filter(lambda each: each.capturable, drivers):
            with self._attempt(f"{'step' if training else 'evaluation'}, graph: {driver.name}"):
                runner = graphed(driver, training)
                if training:
                    self._check_trains(driver, runner)
                runners[driver.name] = runner
        return runners

    def _time(self, what: str, runners: dict[str, Runner], restore: Runner | None = None) -> None:
        """In each round all take the same fresh batches, and another one goes first.

        `restore` runs on them beforehand, to bring back the ids that have been evicted.
        """
        if not runners:
            return
        loops: dict[str, list[float]] = {name: [] for name in runners}
        order = deque(runners)
        for number in range(1 + self._settings.rounds):
            batches = self._draw(self._settings.steps if number else WARM_UP)
            if restore:
                restore.loop(batches)
            order.rotate()
            for name in filter(loops.__contains__, order):
                earlier = loops.pop(name)  # One that fails is not put back.
                with self._attempt(f"{what}: {name}"):
                    loops[name] = [*earlier, runners[name].loop(batches)]

        times = self.result["times"][what] = {}
        for name, (_, *timed) in loops.items():
            times[name] = {"us": statistics.median(timed), "rounds_us": timed}
            if self._on_gpu and what.endswith("eager") and not restore:
                with self._attempt(f"{what}: {name}"):
                    times[name]["host_us"] = runners[name].enqueue(batches)

    def _profile(self) -> None:
        runners = {each.name: eager(each) for each in self._compared + self._others}
        for flat in self._compared:
            if "evaluation" in self._case.extras:
                runners[f"{flat.name}, evaluation"] = eager(flat, False)
            if "new ids" in self._case.extras:
                runners[NEW_IDS] = eager(flat).after(self._work.with_new_ids)
        for name, runner in runners.items():
            with self._attempt(f"profile: {name}"):
                runner.loop(self._draw(WARM_UP))
                self.result["profiles"][name] = runner.profile(self._draw(5), self._on_gpu)


def measure(name: str, settings: Settings) -> dict[str, Any]:
    measurement = Measurement(name, settings)
    measurement.run()
    result = measurement.result
    del measurement
    gc.collect()
    if torch.cuda.is_initialized() and not result["errors"]:
        torch.cuda.empty_cache()
    return result

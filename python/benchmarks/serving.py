"""Times a replica's pooled lookups beside a peer's, and its readers during updates.

On a GPU the rows are int8, and the peer is FBGEMM's inference table if that is installed. On the
CPU they are float32, and the peer is nn.EmbeddingBag. Peers get row numbers, and hash nothing.
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import on_emberkv
import torch
from timing import Runner, replayed, wait
from torch import Tensor, nn
from workload import CASES, Case, Workload, scattered

from emberkv.torch import FlatBatch, Publisher, Replica

BATCHES = 20
UPDATED_ROWS = 1000
UPDATES = 30

# A name, what it calls some rows, and a function that pools a batch of those.
System = tuple[str, Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]


def published(work: Workload, feed: str) -> tuple[Any, Publisher]:
    module: Any = on_emberkv.build(work)
    on_emberkv.fill(work, module)
    publisher = Publisher(module, feed)
    publisher.publish()
    return module, publisher


def emberkv_on(work: Workload, feed: str) -> System:
    replica = Replica(feed, "int8" if work.device.type == "cuda" else None, device=work.device)
    return "EmberKV", scattered, lambda ids: replica(FlatBatch(ids, work.offsets))


def torch_on(work: Workload) -> System:
    rows = torch.cat([work.first_values(rows) for _, _, rows in work.pages()])
    bag = nn.EmbeddingBag.from_pretrained(rows, mode="sum", include_last_offset=True)
    return "nn.EmbeddingBag", torch.clone, lambda rows: bag(rows, work.offsets)


def fbgemm_on(work: Workload) -> System:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            ("", size, work.case.dim, tbe.SparseType.INT8, tbe.EmbeddingLocation.DEVICE)
            for size in work.case.sizes
        ],
        output_dtype=tbe.SparseType.FP32,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        device=work.device,
    )
    module.initialize_weights()
    tables = module.split_embedding_weights()
    for table, place, rows in work.pages():
        values = work.first_values(rows)
        least, most = values.aminmax(dim=1, keepdim=True)
        scale = (most - least) / 255
        codes, headers = (each[place : place + len(rows)] for each in tables[table])
        codes.copy_(((values - least) / scale).round())
        headers.copy_(torch.cat([scale, least], 1).half().view(torch.uint8))
    offsets = work.offsets.int()
    return "FBGEMM", lambda rows: work.within_tables(rows).int(), lambda ids: module(ids, offsets)


def systems(work: Workload) -> Iterator[System]:
    with tempfile.TemporaryDirectory() as feed:
        published(work, feed)
        yield emberkv_on(work, feed)
    if work.device.type == "cpu":
        yield torch_on(work)
    elif find_spec("fbgemm_gpu"):
        yield fbgemm_on(work)


def time_lookups(name: str, work: Workload, rounds: int) -> None:
    rows = work.draw()
    expected, runners = work.around_first_step(rows)[0], {}
    for system, ids_of, pool in systems(work):
        output = pool(ids_of(rows))
        output = output if output.shape == expected.shape else work.by_bag(output)
        torch.testing.assert_close(output, expected, rtol=0, atol=2e-4 * work.case.bag[1])
        runners["eager", system] = eager = Runner(ids_of, pool)
        if work.device.type == "cuda":
            runners["graph", system] = replayed(eager, ids_of(rows), lambda ids: ids).after(ids_of)
    times: dict[tuple[str, str], list[float]] = {key: [] for key in sorted(runners)}
    for _ in range(rounds):
        batches = [work.draw() for _ in range(BATCHES)]
        for key, runner in runners.items():
            times[key].append(runner.loop(batches))
    for (mode, system), each in times.items():
        print(f"{name:7} {mode} {system:16} {statistics.median(each):9.1f} us")


def time_updates(work: Workload) -> None:
    """Another thread looks up small batches without a pause, while this one applies deltas."""
    with tempfile.TemporaryDirectory() as feed:
        module, publisher = published(work, feed)
        [size] = work.case.sizes
        replica, deltas = Replica(feed, "int8", device=work.device), []
        for _ in range(UPDATES):
            rows = torch.randint(size, (UPDATED_ROWS,), device=work.device)
            module.tables["t0"].assign(scattered(rows), torch.rand_like(work.first_values(rows)))
            deltas.append(publisher.publish())
        batch, over, answers = (
            FlatBatch(scattered(work.draw()), work.offsets),
            threading.Event(),
            [],
        )

        def read() -> None:
            while not over.is_set():
                replica(batch)
                wait()
                answers.append(time.perf_counter())

        replica(batch)
        reader = threading.Thread(target=read)
        reader.start()
        start = time.perf_counter()
        for delta in deltas:
            replica.update(delta)
        took = (time.perf_counter() - start) / UPDATES
        over.set()
        reader.join()
    gaps = [1e3 * (later - earlier) for earlier, later in pairwise(answers)] or [0]
    print(
        f"{UPDATED_ROWS:,} of {size:,} rows: an update takes {1e3 * took:.1f} ms. A reader's "
        f"median call takes {statistics.median(gaps):.2f} ms, and its longest {max(gaps):.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--shrink", default=1, type=int, help="divides tables and batches")
    parser.add_argument("--rounds", default=7, type=int)
    arguments = parser.parse_args()
    with torch.no_grad():
        for name in ("B_sgd", "C_2048"):
            work = Workload(CASES[name].shrunk(arguments.shrink), arguments.device)
            time_lookups(name, work, arguments.rounds)
        case = Case((10**7 // arguments.shrink,), 64, batch=8, optimizer="sgd", bag=(16, 16))
        time_updates(Workload(case, arguments.device))


if __name__ == "__main__":
    main()

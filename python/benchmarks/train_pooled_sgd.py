"""Times the training step `train_pooled_sgd` on EmberKV and on nn.EmbeddingBag(sparse=True).

One table of resident ids, dim 64; Zipf ids in bags of 16, summed; forward, backward and SGD. The
host's clock runs from the call until the device is done. Both take the same batches, and must end
with the same rows. nn.EmbeddingBag is spared the hashing: it gets row numbers.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

import emberkv

DIM = 64
BAG = 16
LR = 0.01
SKEW = 1.05
WARM_UP = 5

Step = Callable[[Tensor], None]


def splitmix64(numbers: np.ndarray) -> Tensor:
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((bits ^ (bits >> np.uint64(31))).view(np.int64))


def zipf_ranks(count: int, universe: int) -> Tensor:
    uniform = torch.rand(count, dtype=torch.float64)
    ranks = (((universe + 1) ** (1 - SKEW) - 1) * uniform + 1) ** (1 / (1 - SKEW))
    return ranks.long().clamp(1, universe) - 1


def microseconds(step: Step, batches: list[Tensor]) -> tuple[float, float]:
    """The median of steps that each start cold and are waited for; then the mean in a loop."""
    wait = torch.cuda.synchronize if batches[0].is_cuda else torch.cpu.synchronize
    cache_filler = torch.zeros(1 << 26, device=batches[0].device)

    def timed(some: list[Tensor]) -> float:
        cache_filler.sum()
        wait()
        start = time.perf_counter()
        for batch in some:
            step(batch)
        wait()
        return (time.perf_counter() - start) / len(some) * 1e6

    return statistics.median([timed([batch]) for batch in batches][WARM_UP:]), timed(batches)


def compare(resident: int, batch_size: int, steps: int) -> None:
    theirs = nn.EmbeddingBag(resident, DIM, mode="sum", sparse=True)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=LR)
    ours = emberkv.torch.EmbeddingBag(resident, DIM, mode="sum", optimizer=emberkv.SGD(lr=LR))
    keys = splitmix64(np.arange(resident)).to(theirs.weight.device)
    for page in zip(keys.split(1 << 20), theirs.weight.split(1 << 20), strict=True):
        ours.table.insert_or_assign(*page)

    row_of_rank = torch.randperm(resident)
    batches = [row_of_rank[zipf_ranks(batch_size, resident)] for _ in range(WARM_UP + steps)]
    offsets = torch.arange(0, batch_size, BAG)
    gradient = torch.randn(len(offsets), DIM)

    def their_step(rows: Tensor) -> None:
        theirs(rows, offsets).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    def our_step(ids: Tensor) -> None:
        ours(ids, offsets).backward(gradient)

    torch.set_default_device(None)  # It would slow every call that is timed.
    their_times = microseconds(their_step, batches)
    our_times = microseconds(our_step, [keys[rows] for rows in batches])
    for how, their, our in zip(("One step", "In a loop"), their_times, our_times, strict=True):
        print(
            f"{how}: nn.EmbeddingBag {their:.0f} us, EmberKV {our:.0f} us, {their / our:.2f} times"
        )

    # The hottest rows have summed millions of gradients, in another order on each side.
    trained, _ = ours.table.find(keys[batches[-1]])
    torch.testing.assert_close(trained, theirs.weight.detach()[batches[-1]], rtol=1e-2, atol=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--resident", type=int, default=1 << 25, help="ids in the table")
    parser.add_argument("--batch", type=int, default=1 << 20, help="ids in a step")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and emberkv.gpu_count() == 0:
        parser.error("there is no GPU; try --device cpu --resident 1000000 --batch 65536")

    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", torch.__version__)
    torch.manual_seed(0)
    torch.set_default_device(arguments.device)
    compare(arguments.resident, arguments.batch, arguments.steps)


if __name__ == "__main__":
    main()

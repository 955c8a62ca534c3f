"""Trains DeepFM on MovieLens and publishes its rows, while another process serves them in int8.

It prints the test AUC of the trainer and of the replica, and the replica's latency during updates.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import torch
from movielens import BATCH_SIZE, EPOCHS, FACTORS, DeepFM, auc, ratings_or_exit
from torch import Tensor, nn

import emberkv
from emberkv.torch import EmbeddingCollection, FlatBatch, Publisher, Replica, TableConfig

STEPS_A_DELTA = 10
REQUEST_SIZE = 64
PATIENCE_SECONDS = 120


class OnCollection(DeepFM):
    """Its one module is the trainer's collection, or a replica of it."""

    def embed(self, ids: Tensor) -> Tensor:
        return self.tables[0](FlatBatch(ids.T)).transpose(0, 1)  # type: ignore[no-any-return]


def publish(model: OnCollection, publisher: Publisher, last: bool = False) -> None:
    """These dense layers are so small that they can travel with the rows."""
    dense = {name: weights.tolist() for name, weights in model.deep.state_dict().items()}
    publisher.publish(metadata={"dense": dense, "last": last})


def train(model: OnCollection, publisher: Publisher, ids: Tensor, clicks: Tensor) -> None:
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
    batches = [part for _ in range(EPOCHS) for part in torch.randperm(len(ids)).split(BATCH_SIZE)]
    for step, batch in enumerate(batches, 1):
        nn.functional.binary_cross_entropy_with_logits(model(ids[batch]), clicks[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_A_DELTA == 0:
            publish(model, publisher)
    publish(model, publisher, last=True)


class Server:
    def __init__(self, feed: Path, device: str) -> None:
        self.replica, self.device = Replica(feed, "int8", device=device), device
        self.model = self.newest_model()

    def newest_model(self) -> OnCollection:
        model, dense = OnCollection([self.replica]), self.replica.tables.metadata["dense"]
        model.deep.load_state_dict({name: torch.tensor(each) for name, each in dense.items()})
        return model.to(self.device).requires_grad_(False)

    def follow(self) -> int:
        """Applies deltas until the trainer's last, and returns their number."""
        count, heard = 0, time.monotonic()
        while not self.replica.tables.metadata["last"]:
            if applied := self.replica.update():
                self.model, count, heard = self.newest_model(), count + applied, time.monotonic()
            elif time.monotonic() - heard > PATIENCE_SECONDS:
                raise TimeoutError("the trainer has stopped publishing")
            time.sleep(0.01)
        return count


def serve(
    feed: Path, device: str, pairs: list[list[int]], ready: Barrier
) -> tuple[list[float], int, float]:
    """Returns the final score of each pair, the number of deltas, and the 99th percentile in ms."""
    torch.set_num_threads(1)
    server, ids = Server(feed, device), torch.tensor(pairs, device=device)
    server.model(ids[:REQUEST_SIZE])
    ready.wait(PATIENCE_SECONDS)
    with ThreadPoolExecutor(1) as background:
        following, seconds = background.submit(server.follow), []
        while not seconds or not following.done():
            request = ids[torch.randint(len(ids), (REQUEST_SIZE,))]
            start = time.perf_counter()
            server.model(request).tolist()
            seconds.append(time.perf_counter() - start)
    latency = 1e3 * torch.tensor(seconds).quantile(0.99).item()
    return server.model(ids).tolist(), following.result(), latency


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="a CSV file with the columns userId, movieId and rating")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = arguments.device
    ids, clicks = ratings_or_exit(arguments.ratings, device)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    held_out, rest = torch.randperm(len(ids)).tensor_split([len(ids) // 10])
    table = TableConfig(int(ids.max()) + 1, 1 + FACTORS, initializer=emberkv.Normal(std=0.01))
    tables = EmbeddingCollection({"user": table, "movie": table}, device=device)
    model = OnCollection([tables]).to(device)

    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as feed,
        context.Manager() as manager,
        ProcessPoolExecutor(1, context) as other_process,
    ):
        publisher, ready = Publisher(tables, feed), manager.Barrier(2)
        publish(model, publisher)
        serving = other_process.submit(serve, Path(feed), device, ids[held_out].tolist(), ready)
        ready.wait(PATIENCE_SECONDS)
        train(model, publisher, ids[rest], clicks[rest])
        scores, deltas, latency = serving.result()
    with torch.no_grad():
        print(f"trainer       test AUC {auc(model.eval()(ids[held_out]), clicks[held_out]):.4f}")
    print(f"int8 replica  test AUC {auc(torch.tensor(scores).to(device), clicks[held_out]):.4f}")
    print(f"During {deltas} deltas, 99% of its requests took under {latency:.2f} ms")


if __name__ == "__main__":
    main()

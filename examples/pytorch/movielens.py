"""Trains one matrix factorization on nn.Embedding and on EmberKV, and prints each one's test RMSE.

nn.Embedding needs the ids counted and renumbered first. EmberKV takes them as they come.
"""

import argparse
import csv
import re
import sys

import pandas as pd
import torch
from torch import Tensor, nn

import emberkv

DIM = 33  # A bias, then the factors.
EPOCHS = 10
BATCH_SIZE = 1024
LR = 0.05
DECAY = 0.1


class Factorization(nn.Module):
    def __init__(self, users: nn.Module, movies: nn.Module) -> None:
        super().__init__()
        self.users = users
        self.movies = movies

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns how far above the mean each user rates each movie, and a penalty on the rows."""
        user, movie = self.users(pairs[:, 0]), self.movies(pairs[:, 1])
        prediction = user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)
        return prediction, DECAY * (user.square().sum() + movie.square().sum())


def fit(
    model: Factorization, optimizers: list[torch.optim.Optimizer], pairs: Tensor, ratings: Tensor
) -> float:
    """Trains on nine tenths of the ratings, and returns the RMSE on the rest."""
    shuffler = torch.Generator().manual_seed(0)
    test, train = torch.randperm(len(pairs), generator=shuffler).tensor_split([len(pairs) // 10])
    targets = ratings - ratings[train].mean()
    for _ in range(EPOCHS):
        for batch in train[torch.randperm(len(train), generator=shuffler)].split(BATCH_SIZE):
            prediction, penalty = model(pairs[batch])
            ((prediction - targets[batch]).square().sum() + penalty).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    prediction, _ = model.eval()(pairs[test])
    return (prediction - targets[test]).square().mean().sqrt().item()


def compare(pairs: Tensor, ratings: Tensor) -> None:
    tables = [
        emberkv.torch.Embedding(
            capacity=1024,
            max_capacity=100_000_000,
            dim=DIM,
            optimizer=emberkv.Adagrad(lr=LR),
            initializer=emberkv.Normal(std=0.05),
            device=pairs.device,
        )
        for _ in ("users", "movies")
    ]

    # So that both models start alike, nn.Embedding copies the rows that the ids will be given.
    ids, numbers = zip(*(column.unique(return_inverse=True) for column in pairs.T), strict=True)
    with torch.no_grad():
        rows = [table(its_ids) for table, its_ids in zip(tables, ids, strict=True)]
    dense = Factorization(*(nn.Embedding.from_pretrained(part, freeze=False) for part in rows))
    optimizer = torch.optim.Adagrad(dense.parameters(), lr=LR)
    rmse = fit(dense, [optimizer], torch.stack(numbers, dim=1), ratings)
    print(f"nn.Embedding  test RMSE {rmse:.4f}")

    rmse = fit(Factorization(*tables), [], pairs, ratings)  # Backward itself updates the rows.
    print(f"EmberKV       test RMSE {rmse:.4f}")


def read_ratings(path: str) -> tuple[Tensor, Tensor]:
    """Returns the (user, movie) pairs, and their ratings."""
    table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str)
    table = table.dropna(how="all").rename(columns=lambda name: re.sub(r"[\s_]", "", name).lower())
    if not {"userid", "movieid", "rating"} <= {*table}:
        raise ValueError("the first line must name the columns userId, movieId and rating")
    pairs = torch.tensor(table[["userid", "movieid"]].astype("int64").to_numpy().copy())
    ratings = torch.tensor(table["rating"].astype("float32").to_numpy())
    if len(ratings) < 10 or not ratings.isfinite().all():
        raise ValueError("ten ratings or more are needed, and each must be a finite number")
    return pairs, ratings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="a CSV file with the columns userId, movieId and rating")
    has_gpu = torch.cuda.is_available() and emberkv.gpu_count() > 0
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    arguments = parser.parse_args()
    try:
        pairs, ratings = (part.to(arguments.device) for part in read_ratings(arguments.ratings))
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"cannot read {arguments.ratings}: {error}")

    torch.manual_seed(0)
    compare(pairs, ratings)


if __name__ == "__main__":
    main()

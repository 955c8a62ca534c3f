"""Trains DeepFM on MovieLens twice, on nn.Embedding and on EmberKV, and prints each one's test AUC.

The model, its first weights and the loop are the same. Only the line that makes the tables differs.
"""

import argparse
import csv
import sys
from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor, nn

import emberkv

FACTORS = 16
EPOCHS = 3
BATCH_SIZE = 256
MICRO_BATCHES = 4
LIKED = 4.0  # The least rating that counts as a click.

ID = (r"[-+]?\d{1,19}(\.0)?", "a 64-bit integer")
RATING = (r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|\d+,\d\d?)", "a number")
COLUMNS = {"userid": ID, "movieid": ID, "rating": RATING}


class DeepFM(nn.Module):
    """Each field has a table, whose rows are a weight and then the factors."""

    def __init__(self, tables: list[nn.Module], fields: int = 2) -> None:
        super().__init__()
        self.tables = nn.ModuleList(tables)
        self.deep = nn.Sequential(nn.Linear(fields * FACTORS, 64), nn.ReLU(), nn.Linear(64, 1))

    def embed(self, ids: Tensor) -> Tensor:
        return torch.stack([table(its) for table, its in zip(self.tables, ids.T, strict=True)], 1)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.embed(ids)
        weights, factors = rows[:, :, 0], rows[:, :, 1:]
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        return weights.sum(1) + pairs + self.deep(factors.flatten(1)).squeeze(1)


def train(model: nn.Module, ids: Tensor, clicks: Tensor) -> None:
    device = ids.device.type
    batches = [part for _ in range(EPOCHS) for part in torch.randperm(len(ids)).split(BATCH_SIZE)]
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches) / MICRO_BATCHES)
    scaler = torch.amp.GradScaler(device)
    for step, batch in enumerate(batches, 1):
        with torch.autocast(device, torch.float16):
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids[batch]), clicks[batch])
        scaler.scale(loss / MICRO_BATCHES).backward()
        if step % MICRO_BATCHES == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()


def auc(scores: Tensor, clicks: Tensor) -> float:
    """How often a click scores higher than a non-click. A tie counts half."""
    others, own = scores[clicks == 0].sort().values, scores[clicks == 1]
    beaten = torch.searchsorted(others, own) + torch.searchsorted(others, own, right=True)
    return (beaten.double().mean() / (2 * len(others))).item()


def score(make_table: Callable[[Tensor], nn.Module], ids: Tensor, clicks: Tensor) -> float:
    """Trains on nine tenths of the ratings, and returns the AUC on the rest."""
    torch.manual_seed(0)
    first_rows = [0.01 * torch.randn(int(most) + 1, 1 + FACTORS) for most in ids.amax(0)]
    with torch.random.fork_rng(devices=[]):  # A table draws a seed, and its twin does not.
        tables = [make_table(rows) for rows in first_rows]
    model = DeepFM(tables).to(ids.device)
    held_out, rest = torch.randperm(len(ids)).tensor_split([len(ids) // 10])
    train(model, ids[rest], clicks[rest])
    with torch.no_grad():
        return auc(model.eval()(ids[held_out]), clicks[held_out])


TABLES: dict[str, Callable[[Tensor], nn.Module]] = {
    "nn.Embedding": lambda rows: nn.Embedding.from_pretrained(rows, freeze=False),
    "EmberKV": lambda rows: emberkv.torch.Embedding.from_pretrained(rows, freeze=False),
}


def read_columns(path: str) -> pd.DataFrame:
    """Returns the text of COLUMNS, checked, without titles and empty rows."""
    try:  # Told of a header, pandas would shift the columns if the rows have one cell more.
        cells = pd.read_csv(
            path,
            sep=None,
            engine="python",
            encoding="utf-8-sig",
            header=None,
            dtype=str,
            na_filter=False,
        )
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{error}. Save it as UTF-8 CSV that starts with the header") from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    top = cells.head(10).replace(r"[\s_]", "", regex=True).map(str.lower)
    headers = top[[all([*row].count(name) == 1 for name in COLUMNS) for row in top.to_numpy()]]
    if headers.empty:
        raise ValueError("the first line must name the columns userId, movieId and rating once")
    rows = cells.iloc[headers.index[0] + 1 :].set_axis(headers.iloc[0], axis=1)
    table = rows.loc[(rows != "").any(axis=1), [*COLUMNS]]
    for name, (pattern, kind) in COLUMNS.items():
        fits = table[name].str.fullmatch(pattern).to_numpy(bool)
        if not fits.all():
            row = fits.argmin()
            raise ValueError(f"data row {row + 1}: {name} {table[name].iloc[row]!r} is not {kind}")
    return table


def read_ratings(path: str) -> tuple[Tensor, Tensor]:
    """Returns the (user, movie) pairs, renumbered from 0 as nn.Embedding needs, and the clicks."""
    table = read_columns(path)
    ids = table[["userid", "movieid"]].replace(r"\.0$", "", regex=True)
    pairs = torch.tensor(ids.astype("int64").to_numpy().copy())
    ratings = torch.tensor(table["rating"].str.replace(",", ".").astype("float32").to_numpy())
    if len(ratings) < 1000:
        raise ValueError(f"1,000 ratings or more are needed; found {len(ratings)}")
    if not ratings.min() < LIKED <= ratings.max():
        raise ValueError(f"some ratings must be below {LIKED}, and some not")
    numbers = [column.unique(return_inverse=True)[1] for column in pairs.T]
    return torch.stack(numbers, 1), (ratings >= LIKED).float()


def ratings_or_exit(path: str, device: str) -> tuple[Tensor, Tensor]:
    try:
        ids, clicks = read_ratings(path)
    except (OSError, OverflowError, ValueError, csv.Error) as error:
        sys.exit(f"cannot read {path}: {error}")
    return ids.to(device), clicks.to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="a CSV file with the columns userId, movieId and rating")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    ids, clicks = ratings_or_exit(arguments.ratings, arguments.device)
    for name, make_table in TABLES.items():
        print(f"{name:13} test AUC {score(make_table, ids, clicks):.4f}")


if __name__ == "__main__":
    main()

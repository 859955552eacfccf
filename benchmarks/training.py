"""Races a whole training step against PyTorch's with fused Adam, from equal weights and on equal threads.

The loss on one batch is compared before and after an update. Both sides cycle through the same batches.
"""

import itertools
import time

import numpy as np
import torch
from tables import duration, ratio, table

from rnnc import nn
from rnnc._cli.timing import TOLERANCE, race

BATCH, STEPS, HIDDEN, VOCABULARY, BATCHES = 32, 50, 64, 20_000, 8
# Small, since a loss near zero would slow PyTorch with denormals, and large steps amplify rounding errors.
RATE = 1e-5


class Sentiment(nn.Model):
    def __init__(self):
        self.embed, self.lstm, self.out = nn.Embedding(VOCABULARY, 300), nn.LSTM(HIDDEN), nn.Linear(2)

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0][:, -1])


class TorchSentiment(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, 300)
        self.lstm = torch.nn.LSTM(300, HIDDEN, batch_first=True)
        self.out = torch.nn.Linear(HIDDEN, 2)

    forward = Sentiment.forward


class Normalised(nn.Model):
    def __init__(self):
        self.cell, self.out = nn.LayerNormLSTMCell(HIDDEN), nn.Linear(2)

    def forward(self, x):
        return self.out(self.cell.unroll(x)[1][0])


class TorchCell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_ih, self.weight_hh = (torch.nn.Parameter(torch.empty(4 * HIDDEN, HIDDEN)) for _ in "ih")
        self.norm_ih, self.norm_hh, self.norm_c = (torch.nn.LayerNorm(n * HIDDEN) for n in (4, 4, 1))

    def forward(self, x, h, c):
        i, f, g, o = (self.norm_ih(x @ self.weight_ih.T) + self.norm_hh(h @ self.weight_hh.T)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norm_c(c).tanh(), c


class TorchNormalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = TorchCell(), torch.nn.Linear(HIDDEN, 2)

    def forward(self, x):
        h = c = x.new_zeros(len(x), HIDDEN)
        for step in x.unbind(1):
            h, c = self.cell(step, h, c)
        return self.out(h)


def sentences(random):
    """Like short reviews: about 21 words by Zipf's law, padded on the left."""
    odds = 1 / np.arange(1, VOCABULARY)
    ids = 1 + random.choice(VOCABULARY - 1, (BATCH, STEPS), p=odds / odds.sum())
    lengths = random.normal(21, 9, (BATCH, 1)).clip(1, STEPS)
    return np.where(np.arange(STEPS) >= STEPS - lengths, ids, 0)


def unrepeated_words(random):
    return random.choice(VOCABULARY, (BATCH, STEPS), replace=False)


def features(random):
    return random.standard_normal((BATCH, STEPS, HIDDEN), np.float32)


WORKLOADS = {
    "sentiment": (Sentiment, TorchSentiment, sentences),
    "sentiment-no-repeats": (Sentiment, TorchSentiment, unrepeated_words),
    "layernorm-lstm": (Normalised, TorchNormalised, features),
}


def measure(name: str, threads: int, seconds: float) -> list[str]:
    torch.set_num_threads(threads)
    ours, theirs, draw = WORKLOADS[name]
    model, twin, random = ours(), theirs(), np.random.default_rng(0)
    batches = [(draw(random), random.integers(0, 2, BATCH)) for _ in range(BATCHES)]
    batches.insert(0, batches[0])
    model.compile(batches[0][:1], nn.softmax_cross_entropy, nn.Adam(RATE), threads=threads)
    twin.load_state_dict({key: torch.tensor(item.numpy()) for key, item in model.parameters().items()})
    optimizer = torch.optim.Adam(twin.parameters(), RATE, fused=True)
    arrays = itertools.cycle(batches)
    tensors = itertools.cycle([tuple(map(torch.from_numpy, batch)) for batch in batches])

    def our_step() -> float:
        return model.train_one_batch(*next(arrays))

    def their_step() -> float:
        inputs, labels = next(tensors)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(twin(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    start = time.perf_counter()
    first = our_step()
    compiling = time.perf_counter() - start
    if (error := max(abs(first - their_step()), abs(our_step() - their_step()))) > TOLERANCE:
        raise ValueError(f"{name}: the losses differ by {error:.1e}")
    our_time, their_time = race({"rnnc": our_step, "PyTorch": their_step}, seconds).values()
    return [duration(our_time), duration(their_time), ratio(their_time / our_time), duration(compiling)]


def steps(scale: float) -> str:
    rows = [[f"`{name}`", n, *measure(name, n, 1.5 * scale)] for name in WORKLOADS for n in (1, 2)]
    return table(["Workload", "Threads", "rnnc", "PyTorch", "Speed-up", "rnnc's first step"], rows)


TABLES = {"steps": steps}

"""Rounds for McMahan's 2NN to reach 97% on IID MNIST, by a plain PyTorch loop that shares only netfl's file reader.

    python benchmarks/mcmahan.py [FOLDER]

It checks scenarios/papers/mcmahan.toml at its best step sizes. FOLDER holds MNIST; by default it is downloaded.
"""

import sys
from itertools import count
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from netfl.data.downloads import MNIST
from netfl.data.idx import read_folder


def rounds(data, batch, lr, every, seed):
    x, y, test_x, test_y = map(torch.from_numpy, (data.train.x, data.train.y, data.test.x, data.test.y))
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
    clients, optimizer = torch.randperm(60_000).view(100, 600), torch.optim.SGD(model.parameters(), lr)
    for round in count(1):
        start, ends = {name: value.clone() for name, value in model.state_dict().items()}, []
        for own in clients[torch.randperm(100)[:10]]:
            model.load_state_dict(start)
            for rows in own[torch.randperm(600)].split(batch):
                optimizer.zero_grad()
                functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
            ends.append({name: value.clone() for name, value in model.state_dict().items()})
        model.load_state_dict({name: torch.stack([end[name] for end in ends]).mean(0) for name in start})
        with torch.no_grad():
            if round % every == 0 and (model(test_x).argmax(1) == test_y).sum() >= 9700:
                return round


if __name__ == "__main__":
    data = read_folder(Path(sys.argv[1]) if sys.argv[1:] else MNIST.folder())
    for name, settings in {"FedAvg": (10, 0.2, 1), "FedSGD": (600, 0.5, 5)}.items():
        print(name, [rounds(data, *settings, seed) for seed in range(3)], flush=True)

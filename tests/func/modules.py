"""Small models with what real ones have: batch norm, frozen layers, tied weights and buffers."""

import torch
from torch import nn


class Average(nn.Module):
    """Keeps two moving averages, one written in place and one rebound, and a constant."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("in_place", torch.zeros(width))
        self.register_buffer("rebound", torch.zeros(width))
        self.register_buffer("offset", torch.linspace(0, 1, width), persistent=False)

    def forward(self, x):
        if self.training:
            mean = x.detach().reshape(-1, x.shape[-1]).mean(0)
            self.in_place.mul_(0.9).add_(0.1 * mean)
            self.rebound = 0.5 * self.rebound + 0.5 * mean
        return x + self.offset - self.in_place.clone() + self.rebound


def mlp(dropout=0.0):
    first, second, third = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6)
    first.requires_grad_(False)
    third.weight = second.weight
    layers = [first, nn.Tanh(), second, nn.BatchNorm1d(6), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Dropout(dropout), third, Average(6), nn.Linear(6, 3))


def convnet(dropout=0.0):
    first, shared, norm = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)
    first.weight.requires_grad_(False)
    layers = [first, nn.Tanh(), shared, norm, nn.Tanh(), shared, norm, nn.Dropout2d(dropout)]
    return nn.Sequential(*layers, nn.Flatten(), Average(18), nn.Linear(18, 3))


class Language(nn.Module):
    """Reads tokens and predicts one, through the embedding's own weight."""

    def __init__(self, middle):
        super().__init__()
        self.embed, self.middle, self.norm = nn.Embedding(3, 4), middle, nn.BatchNorm1d(4)
        self.frozen, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.randn(5, 4))

    def forward(self, tokens):
        hidden = self.middle(self.frozen(self.embed(tokens)) + self.positions)
        return self.head(self.norm((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1)))


def lstm(dropout=0.0):
    return Language(nn.LSTM(4, 4, 2, batch_first=True, dropout=dropout))


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)
    return Language(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


MODELS = {"mlp": mlp, "convnet": convnet, "lstm": lstm, "transformer": transformer}


def inputs(name, *lead):
    """A batch of 8 rows for the model of this name, after the axes `lead`."""
    if name in ("lstm", "transformer"):
        return torch.randint(3, (*lead, 8, 5))
    return torch.randn(*lead, 8, *((4,) if name == "mlp" else (1, 3, 3)), dtype=torch.float64)

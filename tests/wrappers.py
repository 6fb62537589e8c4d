"""Wrapper classes that several test files share. Each token spells the id beside it."""

import torch

import treetensor as tt


class Text(tt.TensorWrapper):
    ids: torch.Tensor
    tokens: list[list[str]]


class Batch(tt.TensorWrapper):
    ids: torch.Tensor
    tokens: list[list[str]]
    x: torch.Tensor
    labels: torch.Tensor
    names: list[str]
    extra: dict | None = None
    split: str = "train"


class Pair(tt.TensorWrapper):
    a: object
    b: object = None


def spell(ids):
    return [spell(part) for part in ids] if ids.ndim else f"t{int(ids)}"


def text(rows, length, start=0):
    ids = torch.arange(rows * length).reshape(rows, length) + start
    return Text(ids, spell(ids))


def batch(rows=3, length=4, start=0):
    ids = text(rows, length, start).ids
    labels = torch.arange(rows) + start
    x = torch.stack([ids, -ids], -1).float()
    extra = {"weights": labels.float(), "sources": spell(labels), "version": 2}
    return Batch(ids, spell(ids), x, labels, spell(labels), extra)

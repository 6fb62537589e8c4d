"""Expected costs, after DiCE (Foerster et al., 2018) and Pyro's use of it.

Every estimator reduces its plate by a weighted sum. So each term can be reduced on its own, over
just the draws that it depends on. Terms are added up only once they have the same plates.
"""

import reprlib
from typing import Any

import torch
from torch import Tensor

from treetensor._errors import PlateError
from treetensor._inference.draw import CORRECTED, ENUMERATED, SUBSET, Draw
from treetensor._inference.draw_graph import DrawGraph, Factor, common_device
from treetensor._plates.core.frame import Frame
from treetensor._plates.core.plate import Plate, Plates, plate_list
from treetensor._plates.core.plated import make_plated


def expectation(cost: Any, *draws: Draw) -> Tensor:
    """Estimate the expected cost, such that its derivatives estimate the true derivatives.

    Each sample plate is reduced with its estimator's weights. Data plates are summed, times `total
    / size`.

    Args:
        cost: A scalar for each element, a list or tree of them, or a `MultiFrameTensor`.
        *draws: Every draw that the cost depends on, in any order.

    Returns:
        A scalar tensor without plates, in float32 at least.

    Raises:
        TypeError: If one of `draws` is not a `Draw`.
        PlateError: If a term is not a scalar, or lacks a plate that one of its draws lives in; or
            if a draw is missing, given twice, or unused by the cost.

    >>> from treetensor.estimators import Enumerate
    >>> row = tt.Plate("data", 1, total=10)
    >>> def loss(p):
    ...     z = tt.sample("z", torch.distributions.Bernoulli(p), Enumerate(), plates=[row])
    ...     return tt.expectation(3 * z.value, z)
    >>> func.grad(loss)(torch.tensor(0.25))
    tensor(30.)
    """
    graph = DrawGraph(draws)
    terms = graph.terms(cost)
    weights = [graph.factor(draw._weight, "A draw") for draw in graph.draws]
    offsets = [
        None if draw._offset is None else graph.factor(draw._offset, "A baseline")
        for draw in graph.draws
    ]
    graph.check_given()
    guard = any([draw._aux.method in (ENUMERATED, SUBSET) for draw in draws])

    # Bucket i + 1 holds the terms whose last draw is number i, and bucket 0 those with none.
    buckets: list[list[Factor]] = [[] for _ in range(len(draws) + 1)]
    for term in terms:
        buckets[term.draws.bit_length()].append(term)
    for i in reversed(range(len(draws))):
        draw, bucket = graph.draws[i], buckets.pop()
        if len(bucket) == 0:
            raise PlateError(
                f"Nothing in the cost depends on the draw {draw.plate.name!r}. Leave it out; or, "
                "if its value was taken through tt.untag, keep its plate on the cost."
            )
        reduced = [_reduce(graph, t, draw, weights[i], guard) for t in _add_alike(graph, bucket)]
        offset = offsets[i]
        if offset is not None:
            _check_ancestors(graph, weights, i, offset)
            reduced.append(graph.sum(offset, draw.plate.name))
        for term in reduced:
            buckets[term.draws.bit_length()].append(term)

    total = None
    for term in _add_alike(graph, buckets[0]):
        for name in term.plates:
            term = graph.scaled_sum(term, name)
        total = term.data if total is None else total + term.data
    if total is None:
        return torch.tensor(0.0)
    # Infinite costs were hidden from the gradient. If one counts, make the gradient non-finite.
    return total * torch.where(total.isfinite(), 1, total.detach().abs()) if guard else total


def _check_ancestors(graph: DrawGraph, weights: list[Factor], index: int, baseline: Factor) -> None:
    """Refuse a baseline that depends on a draw that is not an ancestor of draw `index`.

    `sample` cannot check this, because it does not see the ancestors of an enumerated parent.
    """
    known = weights[index].draws
    while baseline.draws & ~known:
        index -= 1
        if index < 0:
            raise PlateError(
                f"The baseline of {graph.last(known)!r} depends on the draw "
                f"{graph.last(baseline.draws & ~known)!r}, which is not one of its ancestors. "
                "Compute the baseline from the draw's data and ancestors alone."
            )
        if known >> index & 1:
            known |= weights[index].draws


def _add_alike(graph: DrawGraph, terms: list[Factor]) -> list[Factor]:
    """Add up the terms that have the same draws and data plates."""
    sums: dict[Any, Factor] = {}
    for term in terms:
        key = term.draws, term.plates
        sums[key] = graph.combine(torch.add, sums[key], term) if key in sums else term
    return list(sums.values())


def _reduce(graph: DrawGraph, term: Factor, draw: Draw, weight: Factor, guard: bool) -> Factor:
    """The weighted sum of a term over a draw's outcomes.

    With `guard`, an outcome of weight 0 adds 0 even if its cost is infinite.
    """
    lost = weight.draws & ~term.draws
    if lost and draw._aux.method != ENUMERATED:
        raise PlateError(
            f"A term has the plate of the draw {draw.plate.name!r}, which was sampled for each "
            f"outcome of {graph.last(lost)!r}, but has lost that plate. Reduce children before "
            "their parents: marginalize both draws, or neither."
        )
    finite = term.like(torch.where(term.data.isfinite(), term.data, 0)) if guard else term
    product = graph.combine(torch.mul, weight, finite)
    if draw._aux.over is not None:
        others = _mean_of_others(graph, finite, draw._aux.over)
        baseline = graph.combine(torch.mul, weight.like(1 / draw.plate.size - weight.data), others)
        product = graph.combine(torch.add, product, baseline)
    if guard:
        # Add the infinite part separately and detached, so that the backward pass has no 0 * inf.
        infinite = term.like((term.data - finite.data).detach())
        reached = graph.combine(lambda w, f: torch.where(w != 0, f, 0), weight, infinite)
        product = graph.combine(torch.add, product, reached)
    return graph.sum(product, draw.plate.name)


def _mean_of_others(graph: DrawGraph, term: Factor, name: str) -> Factor:
    """For each element of the plate `name`, the mean of the term over the other elements."""
    if name not in term.axes:
        return term
    total = term.data.sum(term.axes.index(name), keepdim=True)
    return term.like((total - term.data) / (graph.plates[name].size - 1))


class Dice:
    """The DiCE weights of some draws, as in Pyro's class of this name.

    Args:
        *draws: The draws, in any order.

    Raises:
        TypeError: If one of `draws` is not a `Draw`.
        PlateError: If two draws have the same name.

    >>> from treetensor.estimators import Enumerate
    >>> z = tt.sample("z", torch.distributions.Bernoulli(0.25), Enumerate())
    >>> tt.untag(tt.Dice(z).in_context(z.value.plates))
    tensor([0.7500, 0.2500])
    """

    __module__ = "treetensor"

    def __init__(self, *draws: Draw) -> None:
        self._draws = tuple(DrawGraph(draws).draws)

    def in_context(self, plates: Plates) -> Any:
        """Compute the weight that a cost with these plates gets from the draws it depends on.

        Args:
            plates: The plates of the cost, or their names.

        Returns:
            The product of the weights of those draws and their ancestors, summed down to `plates`.
                It is not scaled by any plate's `total`.

        Raises:
            PlateError: If a name is unknown, a draw is missing, or one of those draws uses a
                baseline or `DisARM`.
        """
        graph = DrawGraph(self._draws)
        weights = [graph.factor(draw._weight, "A draw") for draw in graph.draws]
        result = _unit_factor(graph, plate_list(plates), common_device(weights))
        wanted = result.draws
        for i in reversed(range(len(weights))):
            aux = graph.draws[i]._aux
            if not result.draws >> i & 1:
                continue
            if aux.method == CORRECTED:
                raise PlateError(
                    f"The draw {aux.plate.name!r} uses {aux.estimator} with a baseline or pairing, "
                    "which is not a plain weight. Use tt.expectation, or drop the baseline."
                )
            result = graph.combine(torch.mul, result, weights[i])
            if not wanted >> i & 1:
                result = graph.sum(result, aux.plate.name)
        if result.draws >> len(weights):
            graph.check_given()
        return graph.value(result)

    def expectation(self, cost: Any) -> Tensor:
        """Estimate the expected cost over these draws, as `tt.expectation(cost, *draws)` does.

        Args:
            cost: A scalar for each element, a list or tree of them, or a `MultiFrameTensor`.

        Returns:
            A scalar tensor without plates.

        Raises:
            PlateError: If `tt.expectation` would refuse this cost.
        """
        return expectation(cost, *self._draws)

    def __repr__(self) -> str:
        return f"Dice({reprlib.repr([draw.plate.name for draw in self._draws])[1:-1]})"


def _unit_factor(graph: DrawGraph, plates: list[str | Plate], device: torch.device) -> Factor:
    """A factor that is 1 for each element of `plates`."""
    for plate in plates:
        if isinstance(plate, str) and plate not in graph.plates:
            raise PlateError(
                f"No draw has or lives in a plate {plate!r}. Check the name, or pass cost.plates."
            )
    frame = Frame.of([graph.plates[p] if isinstance(p, str) else p for p in plates])
    return graph.factor(make_plated(torch.ones((), device=device), frame, ()), "The context")

"""Marginal likelihoods by tensor variable elimination (Obermeyer et al., 2019).

Factors are grouped by their data plates, and the group with the most plates goes first. The draws
that live in exactly those plates are summed out, cheapest first. What is left is multiplied along
the plates that no remaining draw lives in, and joins an outer group. All of this happens in log
space, so a product is computed as a sum.

A set of draws is an int with one bit for each draw: see `draw_graph`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._compat import differentiating
from treetensor._compat.recomputation import without_saved_tensor_hooks
from treetensor._errors import PlateError
from treetensor._inference.draw import ENUMERATED, PATHWISE, Draw
from treetensor._inference.draw_graph import DrawGraph, Factor, common_device
from treetensor._inference.elimination_order import elimination_order
from treetensor._plates.core.plate import Plate, Plates, name_of, plate_list, unify
from treetensor._plates.core.plated import Names, merge_names
from treetensor._plates.core.size_one_plates import set_bits


def marginalize(log_weight: Any, *draws: Draw, keep: Plates = ()) -> Any:
    """Compute log E[exp(sum of the terms)] over the given draws, by variable elimination.

    It is exact for `Enumerate`. For `Pathwise`, with the terms log p - log q, it is the
    importance-weighted bound.

    Args:
        log_weight: The terms: a scalar for each element, or a list or tree of them.
        *draws: The draws to sum out, in any order. Each uses `Enumerate` or `Pathwise`.
        keep: Data plates to keep in the result instead of summing over them.

    Returns:
        A scalar for each element of the plates in `keep` and of the plates of the draws that were
            not given, ready for `expectation`. It is float32 at least.

    Raises:
        TypeError: If one of `draws` is not a `Draw`.
        PlateError: If a term is not a scalar, a draw uses another estimator, the plates do not
            nest, the elements of a kept or subsampled plate share a draw, or a table would be too
            large.

    >>> from treetensor.estimators import Enumerate
    >>> x = tt.tag(torch.tensor([-1.0, 1.0]), "data")
    >>> z = tt.sample("z", torch.distributions.Bernoulli(0.5), Enumerate(), plates=x.plates)
    >>> log_p = torch.distributions.Normal(2 * z.value - 1, 1.0).log_prob(x)
    >>> tt.untag(tt.marginalize(log_p, z, keep="data"))
    tensor([-1.4852, -1.4852])
    """
    graph = DrawGraph(draws)
    factors = graph.terms(log_weight) + _priors(graph)
    return graph.value(_contract(graph, factors, _kept_plates(graph, plate_list(keep))))


def marginals(log_weight: Any, *draws: Draw) -> dict[str, Any]:
    """Compute the posterior probabilities of each draw's outcomes.

    Args:
        log_weight: The terms, as for `marginalize`.
        *draws: The draws, in any order. Each uses `Enumerate` or `Pathwise`.

    Returns:
        A dict from each draw's name to its probabilities, which lie along its own plate and its
            data plates.

    Raises:
        TypeError: If one of `draws` is not a `Draw`.
        PlateError: If `marginalize` would refuse these terms and draws.

    >>> from treetensor.estimators import Enumerate
    >>> z = tt.sample("z", torch.distributions.Bernoulli(0.5), Enumerate())
    >>> tt.untag(tt.marginals((1 + 2 * z.value).log(), z)["z"])
    tensor([0.2500, 0.7500])
    """
    graph = DrawGraph(draws)
    terms, priors = graph.terms(log_weight), _priors(graph)
    device = common_device(terms + priors)
    probes = [_zero_factor(graph, i, prior, device) for i, prior in enumerate(priors)]
    if len(probes) == 0:
        return {}

    # The log total's gradient for an added factor of zeros is the posterior of that factor's draws.
    def log_total(zeros: list[Tensor]) -> Tensor:
        extra = [probe.like(zero) for probe, zero in zip(probes, zeros)]
        return _contract(graph, terms + priors + extra, ()).data.sum()

    gradient = differentiating(torch.func.grad(log_total))
    masses = without_saved_tensor_hooks(gradient, [probe.data for probe in probes])
    found = {}
    for name, probe, mass in zip(graph.names, probes, masses):
        total = mass.sum(probe.axes.index(name), keepdim=True) if name in probe.axes else mass
        if probe.draws & (graph.bits[name] - 1):  # an outcome of a parent may have no mass
            total = total.masked_fill(total == 0, 1)
        found[name] = graph.value(probe.like(mass / total))
    return {draw.plate.name: found[draw.plate.name] for draw in draws}


def _priors(graph: DrawGraph) -> list[Factor]:
    """The log-weight of each draw's outcomes: their log-probability, or -log n for n samples."""
    factors = []
    for draw in graph.draws:
        prior = graph.factor(draw.log_prob, "A draw")
        if draw._aux.method == PATHWISE:
            uniform = prior.data.new_full((), -math.log(draw.plate.size))
            prior = Factor(uniform, (), prior.draws, prior.plates)
        elif draw._aux.method != ENUMERATED:
            raise PlateError(
                f"The draw {draw.plate.name!r} uses {draw._aux.estimator}, which cannot be "
                "marginalized. Use Enumerate or Pathwise, or leave the draw out here and pass it "
                "to tt.expectation with the result."
            )
        factors.append(prior)
    return factors


def _zero_factor(graph: DrawGraph, index: int, prior: Factor, device: torch.device) -> Factor:
    """Zeros over a draw, its data plates, and the draws that its posterior is conditioned on."""
    draws = prior.draws if graph.draws[index]._aux.method == PATHWISE else 1 << index
    for i in range(len(graph.draws), len(graph.names)):
        if all([name in prior.plates for name in graph.plates[graph.names[i]]._links]):
            draws |= 1 << i
    names = sorted([*prior.plates, *[graph.names[i] for i in set_bits(draws)]])
    axes = tuple([name for name in names if graph.plates[name].size != 1])
    graph.check_size(axes)
    sizes = [graph.plates[name].size for name in axes]
    zeros = torch.zeros(sizes, dtype=prior.data.dtype, device=device)
    return Factor(zeros, axes, draws, prior.plates)


def _kept_plates(graph: DrawGraph, keep: Sequence[str | Plate]) -> Names:
    """The sorted names of the data plates in `keep`, checked against those of the terms."""
    for plate in keep:
        name = name_of(plate)
        if name not in graph.plates or name in graph.names[: len(graph.draws)]:
            raise PlateError(
                f"keep names {name!r}, which is no data plate of the terms. To keep a draw's "
                "plate, leave that draw out of the call."
            )
        if isinstance(plate, Plate):
            graph.plates[name] = unify(graph.plates[name], plate)
    return tuple(sorted([name_of(p) for p in keep if not graph.plates[name_of(p)]._sample]))


def _contract(graph: DrawGraph, factors: list[Factor], keep: Names) -> Factor:
    """Sum all the given draws out of `factors`, and all data plates that need not be kept.

    Besides `keep`, a plate is kept if a draw that was not given lives in it.
    """
    given = (1 << len(graph.draws)) - 1
    implied = tuple(sorted([name for name, draws in graph.residents.items() if draws & ~given]))
    kept = merge_names(keep, implied)
    groups: dict[Names, list[Factor]] = {}
    for factor in factors:
        groups.setdefault(factor.plates, []).append(factor)
    done = []
    while groups:
        plates = sorted(groups, key=len)[-1]
        local = given
        for name, residents in graph.residents.items():
            local &= residents if name in plates else ~residents
        if any([name not in graph.residents for name in plates]):
            local = 0
        for factor in _eliminate(graph, groups.pop(plates), local):
            factor = _multiply_out(graph, factor, factor.draws & given, kept)
            if factor.draws & given:
                groups.setdefault(factor.plates, []).append(factor)
            else:
                done.append(_share_among_rows(graph, factor, keep, kept))
    return _add_factors(graph, done) if done else Factor(torch.tensor(0.0), (), 0, ())


def _multiply_out(graph: DrawGraph, factor: Factor, outer: int, kept: Names) -> Factor:
    """Sum a log-factor over the data plates that none of the draws `outer` lives in.

    `outer` holds the factor's draws that are still to be summed out. The plates in `kept` stay.
    """
    free = [name for name in factor.plates if not graph.residents.get(name, 0) & outer]
    if outer and len(free) == 0:
        raise PlateError(
            f"The plates {list(factor.plates)} do not nest: a term joins the draws "
            f"{[graph.names[i] for i in set_bits(outer)][:8]}, and none lives in all of them, so "
            "exact elimination would take exponential time. Sample the draws of one plate instead."
        )
    for name in free:
        plate = graph.plates[name]
        if outer and name in kept:
            raise PlateError(
                f"The plate {name!r} is kept, for keep= or for a draw that was not given, but its "
                f"elements share the draw {graph.last(outer)!r} and have no separate marginals. "
                f"Draw {graph.last(outer)!r} with plates=[...], or leave it to tt.expectation."
            )
        if outer and plate.total is not None and plate.total != plate.size:
            raise PlateError(
                f"The plate {name!r} is subsampled, but its elements share the draw "
                f"{graph.last(outer)!r}, so scaling their sum would bias the result. Use the whole "
                f"plate, or leave {graph.last(outer)!r} to tt.expectation."
            )
        if name not in kept:
            factor = graph.scaled_sum(factor, name)
    return factor


def _share_among_rows(graph: DrawGraph, factor: Factor, keep: Names, kept: Names) -> Factor:
    """Divide a term among the rows of each kept plate that it lacks, so that it counts once."""
    for name in kept:
        if name in factor.plates:
            continue
        plate = graph.plates[name]
        if name in keep:
            raise PlateError(
                f"A term lies outside the kept plate {name!r}, so it is unclear whether it counts "
                "once or for each element. Add it to the result yourself, or give it that plate."
            )
        if plate.size == 0:
            raise PlateError(
                f"A term lies outside the plate {name!r}, which is kept but has no rows to carry "
                "it. Pass that term to tt.expectation beside the result."
            )
        count = plate.size if plate.total is None else plate.total
        # Record the total that we divide by, so that a later term with another is refused.
        graph.plates[name] = Plate(name, plate.size, count, _links=plate._links)
        plates = merge_names(factor.plates, (name,))
        factor = Factor(factor.data / count, factor.axes, factor.draws, plates)
    return factor


def _add_factors(graph: DrawGraph, factors: list[Factor]) -> Factor:
    if len(factors) > 2:  # add those with few draws first, to keep the partial sums small
        factors = sorted(factors, key=lambda f: len([x for x in f.axes if x in graph.bits]))
    total = factors[0]
    for factor in factors[1:]:
        total = graph.combine(torch.add, total, factor)
    return total


def _eliminate(graph: DrawGraph, factors: list[Factor], local: int) -> list[Factor]:
    """Sum the draws `local` out of `factors`, and return the factors that remain.

    The whole order is planned, and its sizes checked, before anything is computed. A draw with one
    outcome needs no sum and is left out of the plan, which would otherwise take quadratic time for
    a long rollout of such draws.
    """
    single = local & graph.single
    if single:
        factors = [Factor(f.data, f.axes, f.draws & ~single, f.plates) for f in factors]
    remaining = dict(enumerate(factors))
    for step, (index, members) in enumerate(elimination_order(graph, factors, local), len(factors)):
        name = graph.names[index]
        joint = _add_factors(graph, [remaining.pop(member) for member in members])
        if name in joint.axes:
            data = _logsumexp(joint.data, joint.axes.index(name))
        else:
            data = joint.data + math.log(graph.plates[name].size)
        remaining[step] = graph.without(joint, name, data)
    return list(remaining.values())


def _logsumexp(data: Tensor, dim: int) -> Tensor:
    """`torch.logsumexp` without its NaN gradient where all entries are -inf.

    That happens for an unreachable state. Only there is the total 0; elsewhere it is at least 1. So
    replacing a total below 0.5 by 1 avoids log(0), and adding the largest entry still gives -inf.
    `threshold` does that with a cheaper derivative than `clamp`.
    """
    largest = data.detach().amax(dim, keepdim=True)
    total = (data - largest.nan_to_num()).exp_().sum(dim)
    return torch.threshold(total, 0.5, 1.0).log() + largest.squeeze(dim)

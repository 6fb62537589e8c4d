"""Marginal likelihoods by tensor variable elimination (Obermeyer et al., 2019).

Factors are grouped by their data plates, and the innermost group goes first: its own draws are
summed out, cheapest first, and what is left is multiplied along the plates that no remaining draw
lives in. All of it is in log space.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._compat import differentiating
from treetensor._errors import PlateError
from treetensor._inference.draw import ENUMERATED, PATHWISE, Draw
from treetensor._inference.draw_graph import DrawGraph, Factor
from treetensor._inference.elimination_order import elimination_order
from treetensor._plates.core.plate import Plate, Plates, name_of, plate_list, unify
from treetensor._plates.core.plated import Names, merge_names
from treetensor._plates.core.size_one_plates import set_bits


def marginalize(log_weight: Any, *draws: Draw, keep: Plates = ()) -> Any:
    """log E[exp(sum of the terms)] over the given draws, by variable elimination.

    It is exact for `Enumerate`. For `Pathwise`, with the terms log p - log q, it is the
    importance-weighted bound. The result keeps the data plates in `keep`, and the plates of the
    draws that were not given, ready for `expectation`.

    >>> from treetensor.estimators import Enumerate
    >>> x = tt.tag(torch.tensor([-1.0, 1.0]), "data")
    >>> z = tt.sample("z", torch.distributions.Bernoulli(0.5), Enumerate(), plates=x.plates)
    >>> log_p = torch.distributions.Normal(2 * z.value - 1, 1.0).log_prob(x)
    >>> tt.untag(tt.marginalize(log_p, z, keep="data"))
    tensor([-1.4852, -1.4852])
    """
    graph = DrawGraph(draws)
    factors = graph.terms(log_weight) + _priors(graph)
    return graph.value(_contract(graph, factors, _kept(graph, plate_list(keep))))


def marginals(log_weight: Any, *draws: Draw) -> dict[str, Any]:
    """Each draw's posterior probabilities by name, along its own plate and its data plates.

    >>> from treetensor.estimators import Enumerate
    >>> z = tt.sample("z", torch.distributions.Bernoulli(0.5), Enumerate())
    >>> tt.untag(tt.marginals((1 + 2 * z.value).log(), z)["z"])
    tensor([0.2500, 0.7500])
    """
    graph = DrawGraph(draws)
    terms, priors = graph.terms(log_weight), _priors(graph)
    probes = [_probe(graph, i, prior) for i, prior in enumerate(priors)]
    if len(probes) == 0:
        return {}

    # The derivative by a factor of zeros is the posterior over that factor's draws.
    def log_total(zeros: list[Tensor]) -> Tensor:
        extra = [probe.like(zero) for probe, zero in zip(probes, zeros)]
        return _contract(graph, terms + priors + extra, ()).data.sum()

    masses = differentiating(torch.func.grad(log_total))([p.data for p in probes])
    found = {}
    for name, probe, mass in zip(graph.names, probes, masses):
        total = mass.sum(probe.axes.index(name), keepdim=True) if name in probe.axes else mass
        if probe.draws & (graph.bits[name] - 1):  # an outcome of a parent may have no mass
            total = total.masked_fill(total == 0, 1)
        found[name] = graph.value(probe.like(mass / total))
    return {draw.plate.name: found[draw.plate.name] for draw in draws}


def _priors(graph: DrawGraph) -> list[Factor]:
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


def _probe(graph: DrawGraph, index: int, prior: Factor) -> Factor:
    """Zeros over a draw, its data plates, and the draws that its posterior is conditioned on."""
    draws = prior.draws if graph.draws[index]._aux.method == PATHWISE else 1 << index
    for i in range(len(graph.draws), len(graph.names)):
        if all([home in prior.plates for home in graph.plates[graph.names[i]]._links]):
            draws |= 1 << i
    names = sorted([*prior.plates, *[graph.names[i] for i in set_bits(draws)]])
    axes = tuple([name for name in names if graph.plates[name].size != 1])
    graph.check_size(axes)
    sizes = [graph.plates[name].size for name in axes]
    zeros = torch.zeros(sizes, dtype=prior.data.dtype, device=prior.data.device)
    return Factor(zeros, axes, draws, prior.plates)


def _kept(graph: DrawGraph, keep: Sequence[str | Plate]) -> Names:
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
    given = (1 << len(graph.draws)) - 1
    implied = tuple(sorted([home for home, draws in graph.residents.items() if draws & ~given]))
    kept = merge_names(keep, implied)
    groups: dict[Names, list[Factor]] = {}
    for factor in factors:
        groups.setdefault(factor.plates, []).append(factor)
    done = []
    while groups:
        plates = sorted(groups, key=len)[-1]
        local = given
        for home, residents in graph.residents.items():
            local &= residents if home in plates else ~residents
        if any([home not in graph.residents for home in plates]):
            local = 0
        for factor in _eliminate(graph, groups.pop(plates), local):
            factor = _multiply_out(graph, factor, factor.draws & given, kept)
            if factor.draws & given:
                groups.setdefault(factor.plates, []).append(factor)
            else:
                done.append(_spread(graph, factor, keep, kept))
    return _add(graph, done) if done else Factor(torch.tensor(0.0), (), 0, ())


def _multiply_out(graph: DrawGraph, factor: Factor, outer: int, kept: Names) -> Factor:
    """Sum a log-factor over the data plates that none of the draws `outer` lives in."""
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


def _spread(graph: DrawGraph, factor: Factor, keep: Names, kept: Names) -> Factor:
    """Share a term among the rows of a kept plate, so that `expectation` counts it once."""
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
        # The share is right for this total alone, so a later term must not bring another.
        graph.plates[name] = Plate(name, plate.size, count, _links=plate._links)
        factor = Factor(
            factor.data / count, factor.axes, factor.draws, merge_names(factor.plates, (name,))
        )
    return factor


def _add(graph: DrawGraph, factors: list[Factor]) -> Factor:
    if len(factors) > 2:  # the small ones first, while the sum is small
        factors = sorted(factors, key=lambda f: len([x for x in f.axes if x in graph.bits]))
    total = factors[0]
    for factor in factors[1:]:
        total = graph.combine(torch.add, total, factor)
    return total


def _eliminate(graph: DrawGraph, factors: list[Factor], local: int) -> list[Factor]:
    """Sum out the draws `local`. The whole order is planned, and its sizes checked, first."""
    # A draw of one outcome needs no sum. Planning for a rollout of them would be quadratic.
    single = local & graph.single
    if single:
        factors = [Factor(f.data, f.axes, f.draws & ~single, f.plates) for f in factors]
    live = dict(enumerate(factors))
    for step, (index, members) in enumerate(elimination_order(graph, factors, local), len(factors)):
        name = graph.names[index]
        joint = _add(graph, [live.pop(member) for member in members])
        if name in joint.axes:
            data = _logsumexp(joint.data, joint.axes.index(name))
        else:
            data = joint.data + math.log(graph.plates[name].size)
        live[step] = graph.without(joint, name, data)
    return list(live.values())


def _logsumexp(data: Tensor, dim: int) -> Tensor:
    """torch's has a NaN gradient where all entries are -inf, as for an unreachable state."""
    top = data.detach().amax(dim, keepdim=True)
    total = (data - top.nan_to_num()).exp_().sum(dim)
    # The total is 0 just there. threshold has a cheaper derivative than clamp.
    return torch.threshold(total, 0.5, 1.0).log() + top.squeeze(dim)

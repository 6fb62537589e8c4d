"""What the files `data/47b5888.*` hold. The release of that commit wrote them, by `write`."""

import pickle

import torch
from torch import distributions as D

import treetensor as tt
from tests.io import pickled
from tests.io.test_version1 import grid
from treetensor import estimators, func, optim, random
from treetensor.optim._optimizer import OptimizerChain

TIME = tt.Plate("time", 3)


def decay(count):
    return 0.1 / (1 + count)


def no_state(params):
    return ()


def halve(grads, state, params):
    return tt.tree_map(lambda g: -g / 2, grads), state


def optimizers():
    return {
        "sgd": optim.sgd(0.1),
        "momentum": optim.sgd(decay, momentum=0.9, nesterov=True, weight_decay=0.1),
        "adam": optim.adam(torch.tensor(0.1)),
        "adamw": optim.adamw(0.1, (0.8, 0.9), weight_decay=0.1),
        # `chain` refuses two rates, but a saved one goes on.
        "chain": OptimizerChain(
            optimizers=(optim.clip_by_norm(0.5), optim.adam(0.1), optim.sgd(1.0, 0.5))
        ),
        "own": optim.Optimizer(no_state, halve),
    }


def model():
    layers = torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.25), torch.nn.Linear(2, 1, bias=False)
    layers[2].load_state_dict({"weight": grid(1, 2) / 4})
    return func.pure(torch.nn.Sequential(*layers))


def train(apply, optimizer, run):
    """Two steps, whose data and dropout come from the key."""

    def loss(params, state, key):
        data_key, dropout_key = random.split(key)
        x = random.normal(data_key, (8, 2))
        output, state = random.seeded(apply)(dropout_key, params, state, x)
        return (output - x[:, :1] - 1).square().mean(), state

    for _ in range(2):
        key, step_key = random.split(run["key"])
        grads, state = func.grad(loss, has_aux=True)(run["params"], run["state"], step_key)
        updates, moments = optimizer.update(grads, run["optimizer"], run["params"])
        params = tt.apply_updates(run["params"], updates)
        run = {"params": params, "state": state, "optimizer": moments, "key": key}
    return run


def control(height, perturbed):
    return height * perturbed.sigmoid().sum()


def all_estimators():
    return {
        "pathwise": estimators.Pathwise(2, path_only=True),
        "score": estimators.ScoreFunction(3, estimators.LeaveOneOut()),
        "baseline": estimators.ScoreFunction(2, torch.tensor(0.5)),
        "enumerate": estimators.Enumerate(),
        "unordered": estimators.UnorderedSet(2),
        "disarm": estimators.DisARM(),
        "gumbel": estimators.GumbelSoftmax(),
        "rebar": estimators.Rebar(2, torch.tensor(0.75), 0.5),
        "relax": estimators.Relax(control, torch.tensor(2.0), 2),
        "rao_blackwell": estimators.RaoBlackwell(1, 2),
        "vimco": estimators.Vimco(3),
    }


def draw(name, estimator, logits):
    if name == "pathwise":
        return tt.sample("z", D.Independent(D.Normal(logits, 1.0), 1), estimator)
    if name == "disarm":
        return tt.sample("z", D.Independent(D.Bernoulli(logits=logits), 1), estimator)
    return tt.sample("z", D.OneHotCategorical(logits=logits), estimator)


def cost(z):
    return tt.expectation((z.value * grid(3)).sum().square(), z)


def estimate(name, estimator):
    loss = random.seeded(lambda logits: cost(draw(name, estimator, logits)))
    return func.grad(loss, 1)(random.key(1), grid(3) / 4)


def markov_chain():
    moves, mask = grid(2, 2), tt.tag(torch.tensor([True, True, False]), TIME)
    return tt.chain(
        "z", D.Categorical(grid(2)), lambda z: D.Categorical(moves[z]), along=TIME, mask=mask
    )


def decode(z):
    weight = z.value * tt.tag(grid(3), TIME)
    return tt.marginalize(weight, z), tt.untag(tt.expectation(z.previous, z, keep="time"))


def results(saved, apply, optimizers, estimators):
    """What a program goes on to compute from `saved`."""
    return {
        "runs": {name: train(apply, optimizers[name], run) for name, run in saved["runs"].items()},
        "chain": decode(saved["chain"]),
        "costs": {name: cost(z) for name, z in saved["draws"].items()},
        "gradients": {name: estimate(name, x) for name, x in estimators.items()},
    }


def write(folder):
    apply, params, state = model()
    start = {"params": params, "state": state, "key": random.key(7)}
    tools = {"apply": apply, "optimizers": optimizers(), "estimators": all_estimators()}
    saved = {
        "runs": {
            name: train(apply, x, {**start, "optimizer": x.init(params)})
            for name, x in optimizers().items()
        },
        "chain": markov_chain(),
        "draws": {name: draw(name, x, grid(3)) for name, x in all_estimators().items()},
        # Only a pickle holds a function.
        "optimizers": {k: x for k, x in optimizers().items() if k not in ("momentum", "own")},
        "estimators": {k: x for k, x in all_estimators().items() if k != "relax"},
    }
    tt.save(saved, folder / "47b5888.safetensors")
    torch.save(pickled.nodes(), folder / "47b5888.pt")
    torch.save(saved, folder / "47b5888.training.pt")
    tt.save(results(saved, **tools), folder / "47b5888.results.safetensors")
    others = {
        **pickled.others(),
        "tools": tools,
        "second_structure": tt.tree_structure(saved),
        "second_names": {
            (m.__name__, x): getattr(m, x) for m in (optim, random) for x in m.__all__
        },
    }
    everything = {"nodes": pickled.nodes(), "saved": saved, "others": others}
    (folder / "47b5888.pickle").write_bytes(pickle.dumps(everything))

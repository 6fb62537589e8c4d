"""The value and gradient of whole models, against Pyro. Both validate their arguments.

Each model is a function that gives its parameters, our objective and Pyro's. The two draw the same
noise from the same seed, so they can be compared exactly. Pyro's models close over the parameters,
which spares them its parameter store.
"""

import statistics

import pyro
import pyro.distributions as P
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

import treetensor as tt
from benchmarks.timing import peak_bytes, seconds
from treetensor.estimators import Enumerate

PARALLEL = {"enumerate": "parallel"}
SECONDS_PER_MODEL, FEWEST_ROUNDS = 2.0, 5


def parameters(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def network(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Softplus(), nn.Linear(hidden, outputs))


def normal_parameters(outputs):
    loc, raw = outputs.chunk(2, -1)
    return loc, F.softplus(raw)


def elbo(loss, model, guide=lambda: None):
    return lambda: -loss.differentiable_loss(model, guide)


def gaussian_mixture(components=8, size=40, rows=2000):
    data = torch.randn(rows, size)
    params = weights, loc, root = parameters(
        components, (components, size), (components, size, size)
    )

    def covariances():
        return root @ root.mT / size + torch.eye(size)

    def ours():
        x = tt.tag(data, "data")
        z = tt.sample("z", D.Categorical(logits=weights), Enumerate(), plates=x.plates)
        component = D.MultivariateNormal(loc[z.value], covariances()[z.value])
        return tt.marginalize(component.log_prob(x), z)

    def model():
        with pyro.plate("data", rows):
            z = pyro.sample("z", P.Categorical(logits=weights), infer=PARALLEL)
            pyro.sample("x", P.MultivariateNormal(loc[z], covariances()[z]), obs=data)

    return params, ours, elbo(TraceEnum_ELBO(max_plate_nesting=1), model)


def word_mixture(components=8, words=5000, rows=2000):
    data = torch.randint(words, (rows,))
    params = weights, table = parameters(components, (components, words))

    def ours():
        word = tt.tag(data, "data")
        z = tt.sample("z", D.Categorical(logits=weights), Enumerate(), plates=word.plates)
        return tt.marginalize(D.Categorical(logits=table[z.value]).log_prob(word), z)

    def model():
        with pyro.plate("data", rows):
            z = pyro.sample("z", P.Categorical(logits=weights), infer=PARALLEL)
            pyro.sample("word", P.Categorical(logits=table[z]), obs=data)

    return params, ours, elbo(TraceEnum_ELBO(max_plate_nesting=1), model)


def lda(topics=8, words=1024, documents=32, length=64):
    data = torch.randint(words, (length, documents))
    params = raw_words, raw_topics = parameters((topics, words), (documents, topics))
    word_prior, topic_prior = torch.full((words,), 0.5), torch.full((topics,), 0.5)

    def ours():
        word = tt.tag(data, "position", "document")
        table = tt.sample("table", D.Dirichlet(raw_words.exp() + 1))
        shares = tt.sample("shares", D.Dirichlet(tt.tag(raw_topics.exp() + 1, "document")))
        z = tt.sample("z", D.Categorical(shares.value), Enumerate(), plates=word.plates)
        terms = [
            tt.marginalize(D.Categorical(table.value[z.value]).log_prob(word), z),
            D.Dirichlet(word_prior).log_prob(table.value).sum() - table.log_prob,
            D.Dirichlet(topic_prior).log_prob(shares.value) - shares.log_prob,
        ]
        return tt.expectation(terms, table, shares)

    def model():
        with pyro.plate("topic", topics):
            table = pyro.sample("table", P.Dirichlet(word_prior))
        with pyro.plate("document", documents):
            shares = pyro.sample("shares", P.Dirichlet(topic_prior))
            with pyro.plate("position", length):
                z = pyro.sample("z", P.Categorical(shares), infer=PARALLEL)
                pyro.sample("word", P.Categorical(table[z]), obs=data)

    def guide():
        with pyro.plate("topic", topics):
            pyro.sample("table", P.Dirichlet(raw_words.exp() + 1))
        with pyro.plate("document", documents):
            pyro.sample("shares", P.Dirichlet(raw_topics.exp() + 1))

    return params, ours, elbo(TraceEnum_ELBO(max_plate_nesting=2), model, guide)


def eight_schools():
    effects = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
    params = q_mean, q_spread, q_offset = parameters(2, 2, (2, 8))

    def ours():
        effect, error, loc, raw = tt.tag((effects, errors, *q_offset), "school")
        mean = tt.sample("mean", D.Normal(q_mean[0], q_mean[1].exp()))
        spread = tt.sample("spread", D.LogNormal(q_spread[0], q_spread[1].exp()))
        offset = tt.sample("offset", D.Normal(loc, raw.exp()))
        terms = [
            D.Normal(0.0, 10.0).log_prob(mean.value) - mean.log_prob,
            D.HalfCauchy(25.0).log_prob(spread.value) - spread.log_prob,
            D.Normal(0.0, 1.0).log_prob(offset.value) - offset.log_prob,
            D.Normal(mean.value + spread.value * offset.value, error).log_prob(effect),
        ]
        return tt.expectation(terms, mean, spread, offset)

    def model():
        mean = pyro.sample("mean", P.Normal(0.0, 10.0))
        spread = pyro.sample("spread", P.HalfCauchy(25.0))
        with pyro.plate("school", 8):
            offset = pyro.sample("offset", P.Normal(0.0, 1.0))
            pyro.sample("effect", P.Normal(mean + spread * offset, errors), obs=effects)

    def guide():
        pyro.sample("mean", P.Normal(q_mean[0], q_mean[1].exp()))
        pyro.sample("spread", P.LogNormal(q_spread[0], q_spread[1].exp()))
        with pyro.plate("school", 8):
            pyro.sample("offset", P.Normal(q_offset[0], q_offset[1].exp()))

    return params, ours, elbo(Trace_ELBO(), model, guide)


def crossed_effects(users=200, items=100, rows=256, total=20_000):
    """A batch of ratings. Each is the sum of its user's and its item's effect, plus noise."""
    user, item, ratings = (
        torch.randint(users, (rows,)),
        torch.randint(items, (rows,)),
        torch.randn(rows),
    )
    params = q_user, q_item = parameters((2, users), (2, items))

    def effects(name, q):
        loc, raw = tt.tag(tuple(q), name)
        draw = tt.sample(f"{name} effect", D.Normal(loc, raw.exp()))
        return draw, D.Normal(0.0, 1.0).log_prob(draw.value) - draw.log_prob

    def ours():
        who, what, rating = tt.tag((user, item, ratings), tt.Plate("row", rows, total=total))
        (a, a_term), (b, b_term) = effects("user", q_user), effects("item", q_item)
        mean = tt.take(a.value, "user", who) + tt.take(b.value, "item", what)
        return tt.expectation([a_term, b_term, D.Normal(mean, 1.0).log_prob(rating)], a, b)

    def model():
        with pyro.plate("user", users):
            a = pyro.sample("a", P.Normal(0.0, 1.0))
        with pyro.plate("item", items):
            b = pyro.sample("b", P.Normal(0.0, 1.0))
        with pyro.plate("row", total, subsample=torch.arange(rows)):
            pyro.sample("rating", P.Normal(a[user] + b[item], 1.0), obs=ratings)

    def guide():
        with pyro.plate("user", users):
            pyro.sample("a", P.Normal(q_user[0], q_user[1].exp()))
        with pyro.plate("item", items):
            pyro.sample("b", P.Normal(q_item[0], q_item[1].exp()))

    return params, ours, elbo(Trace_ELBO(), model, guide)


def semi_supervised_vae(rows=100, pixels=784, classes=10, latents=50, hidden=256):
    """The model M2 of Kingma et al. (2014), on one batch with labels and one without."""
    classify, encode, decode = nets = nn.ModuleList(
        [
            network(pixels, hidden, classes),
            network(pixels + classes, hidden, 2 * latents),
            network(latents + classes, hidden, pixels),
        ]
    )
    labelled, unlabelled = (torch.rand(2, rows, pixels) < 0.2).float()
    labels = F.one_hot(torch.randint(classes, (rows,)), classes).float()
    uniform = torch.zeros(classes)

    def bound(x, y):
        z = tt.sample("z", D.Normal(*normal_parameters(encode(torch.cat([x, y])))))
        fit = D.Bernoulli(logits=decode(torch.cat([z.value, y]))).log_prob(x).sum()
        prior = D.Normal(0.0, 1.0).log_prob(z.value).sum()
        return fit + prior + D.OneHotCategorical(logits=uniform).log_prob(y) - z.log_prob, z

    def ours():
        with_labels = tt.expectation(*bound(*tt.tag((labelled, labels), "data")))
        x = tt.tag(unlabelled, "data")
        y = tt.sample("class", D.OneHotCategorical(logits=classify(x)), Enumerate())
        cost, z = bound(x, y.value)
        return with_labels + tt.expectation(cost - y.log_prob, y, z)

    def joined(*parts):
        batch = torch.broadcast_shapes(*[part.shape[:-1] for part in parts])
        return torch.cat([part.expand(*batch, -1) for part in parts], -1)

    def model(x, y):
        with pyro.plate("data", rows):
            z = pyro.sample("z", P.Normal(0.0, 1.0).expand([latents]).to_event(1))
            y = pyro.sample("y", P.OneHotCategorical(logits=uniform), obs=y)
            pyro.sample("x", P.Bernoulli(logits=decode(joined(z, y))).to_event(1), obs=x)

    def guide(x, y):
        with pyro.plate("data", rows):
            if y is None:
                y = pyro.sample("y", P.OneHotCategorical(logits=classify(x)), infer=PARALLEL)
            pyro.sample("z", P.Normal(*normal_parameters(encode(joined(x, y)))).to_event(1))

    plain, enumerating = Trace_ELBO(), TraceEnum_ELBO(max_plate_nesting=1)

    def theirs():
        with_labels = -plain.differentiable_loss(model, guide, labelled, labels)
        return with_labels - enumerating.differentiable_loss(model, guide, unlabelled, None)

    return list(nets.parameters()), ours, theirs


def ragged_notes(sequences, steps, notes):
    """Piano rolls, and which of their steps are real. The rest is padded with zeros."""
    real = torch.arange(steps) < torch.randint(steps // 2, steps + 1, (sequences, 1))
    return ((torch.rand(sequences, steps, notes) < 0.1) & real[..., None]).float(), real


def deep_markov_model(sequences=20, steps=40, notes=88, latents=32, hidden=128):
    """The model of Krishnan et al. (2017). Its guide reads each sequence backwards with a GRU."""
    data, real = ragged_notes(sequences, steps, notes)
    gru, combine, posterior, transition, emit = nets = nn.ModuleList(
        [
            nn.GRU(notes, hidden, batch_first=True),
            nn.Linear(latents, hidden),
            nn.Linear(hidden, 2 * latents),
            network(latents, hidden, 2 * latents),
            network(latents, hidden, notes),
        ]
    )
    start = torch.zeros(latents)

    def guess(previous, future):
        return normal_parameters(posterior((combine(previous).tanh() + future) / 2))

    def ours():
        x, mask = tt.tag((data, real), "sequence")
        futures = gru(x.flip(0))[0].flip(0)
        previous, draws, terms = start, [], []
        for t, (now, is_real, future) in enumerate(zip(x, mask, futures)):
            z = tt.sample(f"z{t}", D.Normal(*guess(previous, future)))
            prior = D.Normal(*normal_parameters(transition(previous))).log_prob(z.value).sum()
            fit = D.Bernoulli(logits=emit(z.value)).log_prob(now).sum()
            terms.append(torch.where(is_real, fit + prior - z.log_prob, 0.0))
            draws.append(z)
            previous = z.value
        return tt.expectation(terms, *draws)

    def model():
        z = start
        with pyro.plate("sequence", sequences):
            for t in pyro.markov(range(steps)):
                with pyro.poutine.mask(mask=real[:, t]):
                    prior = P.Normal(*normal_parameters(transition(z)))
                    z = pyro.sample(f"z{t}", prior.to_event(1))
                    pyro.sample(f"x{t}", P.Bernoulli(logits=emit(z)).to_event(1), obs=data[:, t])

    def guide():
        z, futures = start, gru(data.flip(1))[0].flip(1).unbind(1)
        with pyro.plate("sequence", sequences):
            for t in pyro.markov(range(steps)):
                with pyro.poutine.mask(mask=real[:, t]):
                    z = pyro.sample(f"z{t}", P.Normal(*guess(z, futures[t])).to_event(1))

    return list(nets.parameters()), ours, elbo(Trace_ELBO(), model, guide)


def autoregressive_hmm(sequences=20, steps=100, notes=51, states=16):
    """Each note depends on the state and on whether it sounded one step before.

    Pyro gets its `DiscreteHMM`, which makes one move before the first observation.
    """
    data, real = ragged_notes(sequences, steps, notes)
    before = F.pad(data, (0, 0, 1, -1)).bool()
    params = start, moves, on, off = parameters(states, (states, states), *[(states, notes)] * 2)

    def ours():
        x, sounded, mask = tt.tag((data, before, real), "sequence", "time")
        sequence, time = x.plates
        z = tt.chain(
            "z",
            D.Categorical(start.softmax(-1) @ moves.softmax(-1)),
            lambda previous: D.Categorical(logits=moves[previous]),
            along=time,
            plates=[sequence],
            mask=mask,
        )
        chord = D.Bernoulli(logits=torch.where(sounded, on[z.value], off[z.value]))
        return tt.marginalize(tt.observe(D.Independent(chord, 1), x, mask), z)

    def model():
        chord = P.Bernoulli(logits=torch.where(before[:, :, None], on, off)).to_event(1)
        with pyro.plate("sequence", sequences):
            pyro.sample("x", P.DiscreteHMM(start, moves, chord.mask(real[..., None])), obs=data)

    return params, ours, elbo(Trace_ELBO(), model)


def factorial_hmm(sequences=20, steps=100, notes=51, states=4):
    """Two chains move independently, and the notes depend on both."""
    data, real = ragged_notes(sequences, steps, notes)
    params = start, moves, table = parameters(
        (2, states), (2, states, states), (states, states, notes)
    )

    def ours():
        x, mask = tt.tag((data, real), "sequence", "time")
        sequence, time = x.plates
        a, b = [
            tt.chain(
                name,
                D.Categorical(logits=start[i]),
                lambda previous, i=i: D.Categorical(logits=moves[i][previous]),
                along=time,
                plates=[sequence],
                mask=mask,
            )
            for i, name in enumerate("ab")
        ]
        chord = D.Independent(D.Bernoulli(logits=table[a.value, b.value]), 1)
        return tt.marginalize(tt.observe(chord, x, mask), a, b)

    def model():
        a = b = None
        with pyro.plate("sequence", sequences):
            for t in pyro.markov(range(steps)):
                with pyro.poutine.mask(mask=real[:, t]):
                    first, second = (moves[0][a], moves[1][b]) if t else start
                    a = pyro.sample(f"a{t}", P.Categorical(logits=first), infer=PARALLEL)
                    b = pyro.sample(f"b{t}", P.Categorical(logits=second), infer=PARALLEL)
                    chord = P.Bernoulli(logits=table[a, b]).to_event(1)
                    pyro.sample(f"x{t}", chord, obs=data[:, t])

    return params, ours, elbo(TraceEnum_ELBO(max_plate_nesting=1), model)


MODELS = {
    "Gaussian mixture: 8 components, 40 dimensions, 2,000 rows": gaussian_mixture,
    "Mixture of 8 tables of 5,000 words, 2,000 rows": word_mixture,
    "LDA: 8 topics, 1,024 words, 32 documents of 64": lda,
    "Eight schools": eight_schools,
    "Crossed effects: 256 of 20,000 ratings, 200 users, 100 items": crossed_effects,
    "Semi-supervised VAE: twice 100 images, 10 classes": semi_supervised_vae,
    "Deep Markov model with a GRU: 20 sequences of up to 40": deep_markov_model,
    "Autoregressive HMM: 16 states, 20 sequences of up to 100": autoregressive_hmm,
    "Factorial HMM: 4 by 4 states, 20 sequences of up to 100": factorial_hmm,
}


def contenders(model):
    """Our value and gradient and Pyro's, as functions that have been checked to agree."""
    torch.manual_seed(0)
    params, *objectives = model()

    def with_gradient(objective):
        value = objective()
        return value.detach(), *torch.autograd.grad(value, params)

    runs = [lambda objective=objective: with_gradient(objective) for objective in objectives]
    results = []
    for run in runs:
        torch.manual_seed(1)
        results.append(run())
    for found, expected in zip(*results):
        tolerance = 1e-3 * float(expected.abs().max())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=tolerance)
    return runs


def main():
    print("| Model | Pyro's time | Ours, target 1 | Pyro's peak memory | Ours, target 1.2 |")
    print("|---|---|---|---|---|")
    for name, model in MODELS.items():
        ours, theirs = contenders(model)
        rounds = []
        while len(rounds) < FEWEST_ROUNDS or sum(map(sum, rounds)) < SECONDS_PER_MODEL:
            rounds.append((seconds(ours), seconds(theirs)))
        time = statistics.median(pair[1] for pair in rounds)
        ratio = statistics.median(pair[0] / pair[1] for pair in rounds)
        peak = peak_bytes(theirs)
        print(
            f"| {name} | {time * 1e3:,.1f} ms | {ratio:.2f} | {peak / 1e6:,.2f} MB "
            f"| {peak_bytes(ours) / peak:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()

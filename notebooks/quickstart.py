"""Train an ensemble on scikit-learn's digits, find its hardest images, and train a binary VAE."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import Bernoulli, kl_divergence
from tqdm import trange

import treetensor as tt
from treetensor import func, optim, random
from treetensor.estimators import LeaveOneOut, ScoreFunction

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = tt.TensorStruct(
    {"image": torch.tensor(images).float() / 16, "label": torch.tensor(labels)}
)
digits = digits[torch.randperm(len(digits))]
train, held_out = digits[:1400], digits[1400:]


def batches(steps, title):
    return (train[torch.randint(len(train), (128,))] for _ in trange(steps, desc=title))


# Part 1. A train step is written for one ordinary module. A plate makes it train eight.
def new_classifier():
    hidden = [nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


apply, _, _ = func.pure(new_classifier())
opt = optim.adamw(0.01)


def batch_loss(params, state, key, batch):
    logits, state = random.seeded(apply)(key, params, state, batch["image"])
    return F.cross_entropy(logits, batch["label"]), state


@func.jit
@tt.vmap
def step(params, state, opt_state, key, batch):
    grads, (loss, state) = func.grad_and_value(batch_loss, has_aux=True)(params, state, key, batch)
    updates, opt_state = opt.update(grads, opt_state, params)
    return tt.apply_updates(params, updates), state, opt_state, loss


models = tt.Plate("model", 8)
params, state = tt.tag(tt.stack([func.pure(new_classifier())[1:] for _ in range(8)]), models)
opt_state, losses = tt.vmap(opt.init)(params), []
for key, batch in zip(random.split(random.key(0), 400), batches(400, "ensemble")):
    keys = random.split(key, models)
    params, state, opt_state, loss = step(params, state, opt_state, keys, batch)
    losses.append(tt.untag(loss))
ensemble_curves = torch.stack(losses)

votes = apply.eval()(params, state, held_out["image"])[0].softmax(-1).mean("model")
guesses = votes.argmax(-1)
accuracy = (guesses == held_out["label"]).float().mean()
print(f"Held-out accuracy: {accuracy:.1%}")


def image_loss(params, state, example):
    logits, _ = apply.eval()(params, state, example["image"][None])
    return F.cross_entropy(logits[0], example["label"])


def gradient_norm(params, state, example):
    return tt.tree_norm(func.grad(image_loss)(params, state, example))


difficulty = tt.vmap(gradient_norm)(params, state, tt.tag(held_out, "data")).mean("model")
hardest = tt.untag(difficulty, "data").topk(8).indices


# Part 2. A VAE with 32 binary latents. Change the estimator, and nothing else changes.
def new_mlp(inputs, hidden, outputs):
    def layer(n, m):
        return {"weight": torch.randn(n, m) / n**0.5, "bias": torch.zeros(m)}

    return {"hidden": layer(inputs, hidden), "out": layer(hidden, outputs)}


def mlp(params, x):
    x = torch.relu(x @ params["hidden"]["weight"] + params["hidden"]["bias"])
    return x @ params["out"]["weight"] + params["out"]["bias"]


def vae_loss(params, batch):
    rows = tt.Plate("data", len(batch), total=1)  # so that the sum over rows is a mean
    x = tt.tag((batch["image"] > 0.5).float(), rows)
    q = tt.vmap(lambda x: Bernoulli(logits=mlp(params["encoder"], x)))(x)
    z = tt.sample("z", q, ScoreFunction(8, baseline=LeaveOneOut()))
    error = tt.vmap(lambda x, z: -Bernoulli(logits=mlp(params["decoder"], z)).log_prob(x).sum())
    kl = tt.vmap(lambda q: kl_divergence(q, Bernoulli(0.5)).sum())
    return tt.expectation([error(x, z.value), kl(q)], z)


@func.jit
def vae_step(params, opt_state, batch):
    grads, loss = func.grad_and_value(vae_loss)(params, batch)
    updates, opt_state = vae_opt.update(grads, opt_state, params)
    return tt.apply_updates(params, updates), opt_state, loss


vae, vae_opt = {"encoder": new_mlp(64, 64, 32), "decoder": new_mlp(32, 64, 64)}, optim.adam(0.01)
opt_state, losses = vae_opt.init(vae), []
for batch in batches(400, "VAE"):
    vae, opt_state, loss = vae_step(vae, opt_state, batch)
    losses.append(loss)
vae_curve = torch.stack(losses)
print(f"VAE loss in nats per image: {vae_curve[0]:.1f} at first, {vae_curve[-20:].mean():.1f} now")

figure = Figure(figsize=(10, 5), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=[2, 1])
left, right = top.subplots(1, 2)
left.semilogy(ensemble_curves.numpy(), linewidth=0.6)
left.set(title="Loss of each of the 8 models", xlabel="step", ylabel="cross-entropy")
right.plot(vae_curve.numpy(), linewidth=0.8)
right.set(title="Loss of the VAE", xlabel="step", ylabel="negative ELBO (nats)")
bottom.suptitle("The held-out images with the largest gradients")
for axes, example, guess in zip(bottom.subplots(1, 8), held_out[hardest], guesses[hardest]):
    axes.imshow(example["image"].reshape(8, 8).numpy(), cmap="gray_r")
    axes.set(title=f"{example['label']}, read as {guess}", xticks=[], yticks=[])
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/quickstart.png")
print("Saved outputs/quickstart.png")

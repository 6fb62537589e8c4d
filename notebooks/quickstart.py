"""Train an ensemble on scikit-learn's digits, find its hardest images, and train a binary VAE."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch.distributions import Bernoulli, kl_divergence
from tqdm import trange

import treetensor as tt
from treetensor import func
from treetensor.estimators import LeaveOneOut, ScoreFunction

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = tt.TensorStruct(
    {"image": torch.tensor(images).float() / 16, "label": torch.tensor(labels)}
)
digits = digits[torch.randperm(len(digits))]
train, held_out = digits[:1400], digits[1400:]


def new_mlp(inputs, hidden, outputs):
    def layer(n, m):
        return {"weight": torch.randn(n, m) / n**0.5, "bias": torch.zeros(m)}

    return tt.TensorStruct({"hidden": layer(inputs, hidden), "out": layer(hidden, outputs)})


def mlp(params, x):
    x = torch.relu(x @ params["hidden", "weight"] + params["hidden", "bias"])
    return x @ params["out", "weight"] + params["out", "bias"]


def fit(params, loss, steps, title):
    """Step any tree of parameters with a stock optimizer. `loss` also returns what to plot."""
    flat, unflatten = tt.flatten_params(params)
    optimizer = torch.optim.Adam([flat], lr=0.01)
    curve = []
    for _ in trange(steps, desc=title):
        batch = train[torch.randint(len(train), (128,))]
        flat.grad, shown = func.grad(loss, has_aux=True)(flat, unflatten, batch)
        optimizer.step()
        curve.append(shown.detach())
    return unflatten(flat), torch.stack(curve)


# Part 1. The loss is written for one model and one image. Plates supply the rest.
def image_loss(params, example):
    return F.cross_entropy(mlp(params, example["image"]), example["label"])


def ensemble_loss(flat, unflatten, batch):
    losses = tt.vmap(image_loss)(unflatten(flat), tt.tag(batch, "data")).mean("data")
    return losses.sum("model"), tt.untag(losses, "model")


ensemble = tt.tag(tt.stack([new_mlp(64, 64, 10) for _ in range(8)]), "model")
ensemble, ensemble_curves = fit(ensemble, ensemble_loss, 400, "ensemble")

examples = tt.tag(held_out, "data")
votes = tt.vmap(mlp)(ensemble, examples["image"]).softmax(-1).mean("model")
accuracy = (votes.argmax(-1) == examples["label"]).float().mean("data")
print(f"Held-out accuracy: {accuracy:.1%}")


def gradient_norm(params, example):
    return tt.tree_norm(func.grad(image_loss)(params, example))


difficulty = tt.vmap(gradient_norm)(ensemble, examples).mean("model")
hardest = tt.untag(difficulty, "data").topk(8).indices
guesses = tt.untag(votes.argmax(-1), "data")


# Part 2. A VAE with 32 binary latents. Change the estimator, and nothing else changes.
def vae_loss(flat, unflatten, batch):
    params = unflatten(flat)
    rows = tt.Plate("data", len(batch), total=1)  # so that the sum over rows is a mean
    x = tt.tag((batch["image"] > 0.5).float(), rows)
    q = tt.vmap(lambda x: Bernoulli(logits=mlp(params["encoder"], x)))(x)
    z = tt.sample("z", q, ScoreFunction(8, baseline=LeaveOneOut()))
    error = tt.vmap(lambda x, z: -Bernoulli(logits=mlp(params["decoder"], z)).log_prob(x).sum())
    kl = tt.vmap(lambda q: kl_divergence(q, Bernoulli(0.5)).sum())
    loss = tt.expectation([error(x, z.value), kl(q)], z)
    return loss, loss


vae = tt.TensorStruct({"encoder": new_mlp(64, 64, 32), "decoder": new_mlp(32, 64, 64)})
vae, vae_curve = fit(vae, vae_loss, 400, "VAE")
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

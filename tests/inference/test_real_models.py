"""Models that are fitted to scikit-learn's data sets."""

import pytest
import torch
from sklearn import datasets, mixture
from torch import distributions as D
from torch.nn.functional import binary_cross_entropy_with_logits

import treetensor as tt
from treetensor.estimators import DisARM, Enumerate, GumbelSoftmax, LeaveOneOut, ScoreFunction

LATENTS = 10


def vae_loss(encoder, decoder, images, estimator):
    """The negative evidence lower bound for one image, under a uniform prior."""
    x = tt.tag(images, tt.Plate("data", len(images), total=1))
    logits = encoder(x)
    z = tt.sample("z", D.Bernoulli(logits=logits), estimator)
    error = binary_cross_entropy_with_logits(decoder(z.value), x, reduction="sum")
    entropy = D.Bernoulli(logits=logits).entropy().sum()
    return tt.expectation([error, -entropy, LATENTS * torch.tensor(2.0).log()], z)


@pytest.mark.parametrize(
    "estimator", [ScoreFunction(4, LeaveOneOut()), DisARM(2), GumbelSoftmax(4, 0.3)]
)
def test_a_vae_learns_the_binarised_digits(estimator):
    images = (torch.tensor(datasets.load_digits().data) > 7).double()[torch.randperm(1797)]
    train, held_out = images[:1600], images[1600:]
    encoder, decoder = torch.nn.Linear(64, LATENTS), torch.nn.Linear(LATENTS, 64)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=0.03)
    for _ in range(400):
        optimizer.zero_grad()
        vae_loss(encoder, decoder, train[torch.randint(1600, (64,))], estimator).backward()
        optimizer.step()

    # Without the latents, the best model has one probability for each pixel.
    pixels = D.Bernoulli((train.sum(0) + 1) / 1602)
    exact = vae_loss(encoder, decoder, held_out, Enumerate())
    assert exact < -pixels.log_prob(held_out).sum(1).mean() - 3


def test_a_gaussian_mixture_reaches_scikit_learns_likelihood_on_iris():
    data = torch.tensor(datasets.load_iris().data)
    start = {"weights": torch.zeros(3), "means": data[[0, 50, 100]], "scales": torch.zeros(3, 4, 4)}
    reference = mixture.GaussianMixture(
        3,
        tol=1e-10,
        reg_covar=0,
        max_iter=1000,
        weights_init=[1 / 3] * 3,
        means_init=start["means"].numpy(),
        precisions_init=16 * torch.eye(4).expand(3, 4, 4).numpy(),
    ).fit(data.numpy())

    def model(params):
        x = tt.tag(data, tt.Plate("data", len(data), total=1))
        z = tt.sample("z", D.Categorical(logits=params["weights"]), Enumerate(), plates=x.plates)
        raw = params["scales"]
        tril = (raw.tril(-1) + raw.diagonal(dim1=1, dim2=2).exp().diag_embed()) / 4

        def density(x, z):
            return D.MultivariateNormal(params["means"][z], scale_tril=tril[z]).log_prob(x)

        return density(x, z.value), z

    flat, unflatten = tt.flatten_params(start)
    optimizer = torch.optim.LBFGS(
        [flat.requires_grad_()], max_iter=500, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = -tt.marginalize(*model(unflatten(flat)))
        loss.backward()
        return loss

    optimizer.step(closure)
    assert -closure().item() == pytest.approx(reference.score(data.numpy()), abs=1e-6)
    found = tt.untag(tt.marginals(*model(unflatten(flat)))["z"], "data", "z")
    expected = torch.tensor(reference.predict_proba(data.numpy()))
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)

import torch
from torch import distributions as D

import treetensor as tt
from treetensor import func

STEPS, ENVS = 8, 16


def policy(weight, observation):
    loc = observation @ weight
    return {
        "move": D.Independent(D.Normal(loc[..., :2], 0.5), 1),
        "button": D.Categorical(logits=loc[..., 2:]),
    }


def act(weight, observation):
    """One step of one environment: move to the observation, and press the button for its sign."""
    pi = policy(weight, observation)
    action = {name: dist.sample() for name, dist in pi.items()}
    right = action["button"] == (observation[0] > 0)
    reward = right.double() - (action["move"] - observation).square().sum()
    return tt.TensorStruct(
        {"observation": observation, "pi": pi, "action": action, "reward": reward}
    )


def kl(old, new):
    return sum(D.kl_divergence(old[name], new[name]) for name in new)


def loss(weight, batch):
    old, action = batch["pi"], batch["action"]
    new = policy(weight, batch["observation"])
    ratio = sum(new[k].log_prob(action[k]) - old[k].log_prob(action[k]) for k in new).exp()
    advantage = batch["reward"] - batch["reward"].mean()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return (0.05 * kl(old, new) - gain).mean()


def test_ppo_learns_from_a_buffer_of_distributions():
    step = func.vmap(act, (None, 0), randomness="different")
    weight, rewards = torch.zeros(2, 4), []
    buffer = tt.tree_zeros_like(step(weight, torch.zeros(STEPS * ENVS, 2)))
    for _ in range(15):
        for t in range(STEPS):
            buffer[t * ENVS : (t + 1) * ENVS] = step(weight, torch.randn(ENVS, 2))
        rewards.append(buffer["reward"].mean())
        old = weight
        for rows in torch.randperm(len(buffer)).split(32):
            batch = buffer[rows]
            # The stored policy is the one that made these very rows.
            new = policy(weight, batch["observation"])
            expected = kl(policy(old, batch["observation"]), new)
            torch.testing.assert_close(kl(batch["pi"], new), expected)
            weight = weight - 0.1 * func.grad(loss)(weight, batch)
    assert rewards[0] < -1.5
    assert rewards[-1] > 0
    torch.testing.assert_close(weight[:, :2], torch.eye(2), atol=0.2, rtol=0)

"""Whole training runs through func.pure, optim and random, against stock torch.optim."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treetensor as tt
from tests.func.modules import MODELS, inputs
from treetensor import func, optim, random

each_model = pytest.mark.parametrize("name", MODELS)
STEPS, MODEL = 4, tt.Plate("model", 2)


def batches(name):
    return [(x, torch.randint(3, (8,))) for x in inputs(name, STEPS)]


def optimizer(lr):
    # A large eps, as the gradient of a bias before a batch norm is rounding noise.
    return optim.chain(optim.clip_by_norm(0.5), optim.adamw(lr, eps=1e-4))


def step_of(apply):
    def loss(params, state, key, batch):
        logits, state = (apply if key is None else random.seeded(apply))(
            *([] if key is None else [key]), params, state, batch[0]
        )
        return F.cross_entropy(logits, batch[1]), state

    def step(params, state, opt_state, opt, key, batch):
        grads, state = func.grad(loss, has_aux=True)(params, state, key, batch)
        updates, opt_state = opt.update(grads, opt_state, params)
        return tt.apply_updates(params, updates), state, opt_state

    return step


def trained_by_torch(module, data, lr, keys):
    module = copy.deepcopy(module)
    trained = [p for p in module.parameters() if p.requires_grad]
    opt = torch.optim.AdamW(trained, lr, eps=1e-4)
    for key, (x, labels) in zip(keys, data):
        opt.zero_grad()
        F.cross_entropy(
            module(x) if key is None else random.seeded(module)(key, x), labels
        ).backward()
        nn.utils.clip_grad_norm_(trained, 0.5)
        opt.step()
    return func.pure(module)[1:]


@each_model
def test_training_equals_stock_training(name):
    module, data, opt = MODELS[name](dropout=0.2).double(), batches(name), optimizer(0.05)
    apply, params, state = func.pure(module)
    run = params, state, opt.init(params)
    torch.manual_seed(1)
    for batch in data:
        run = step_of(apply)(*run, opt, None, batch)
    torch.manual_seed(1)
    assert tt.tree_allclose(run[:2], trained_by_torch(module, data, 0.05, [None] * STEPS))
    assert not tt.tree_allclose(run[0], params)


@each_model
@pytest.mark.parametrize("kind", ["ensemble", "sweep"])
def test_each_member_trains_as_it_would_alone(name, kind):
    modules, data = [MODELS[name](dropout=0.2).double() for _ in range(2)], batches(name)
    apply, params, state = func.pure(modules[0])
    rates = torch.tensor([0.05, 0.05 if kind == "ensemble" else 0.01], dtype=torch.float64)
    if kind == "ensemble":
        opt = optimizer(0.05)
        params, state = tt.tag(tt.stack([func.pure(module)[1:] for module in modules]), MODEL)
    else:  # all start from one model, with a state that they share at first
        opt, modules = optimizer(tt.tag(rates, MODEL)), [modules[0]] * 2
    run, keys = (params, state, opt.init(params)), random.split(random.key(0), STEPS)
    for key, batch in zip(keys, data):
        run = tt.vmap(step_of(apply))(*run, opt, random.split(key, MODEL), batch)
    for i, member in enumerate(tt.unstack(tt.untag(run[:2]))):
        own_keys = [random.fold_in(key, i) for key in keys]
        assert tt.tree_allclose(
            member, trained_by_torch(modules[i], data, rates[i].item(), own_keys)
        )


@pytest.mark.parametrize("how", ["keyed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_saved_run_resumes_bit_for_bit(how, compiled, tmp_path):
    apply, params, state = func.pure(MODELS["mlp"](dropout=0.2 * (how == "keyed")).double())
    opt, data, step = optimizer(0.05), batches("mlp"), step_of(apply)
    step = compiled(step) if how == "compiled" else step

    def train(run, key, data):
        for batch in data:
            key, now = random.split(key)
            run = step(*run, opt, now if how == "keyed" else None, tt.tree_map(torch.clone, batch))
        return run, key

    halfway = train((params, state, opt.init(params)), random.key(0), data[:2])
    tt.save(halfway, tmp_path / "run")
    assert tt.tree_allclose(
        train(*tt.load(tmp_path / "run"), data[2:]), train(*halfway, data[2:]), 0, 0
    )
    assert len(compiled.graphs) == (how == "compiled")


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps():
    apply, params, state = func.pure(
        nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
    )
    opt, batch, step = optimizer(0.01), (torch.randn(8, 4), torch.randint(3, (8,))), step_of(apply)
    run, counts = (params, state, opt.init(params)), []
    for i in range(2001):
        run = step(*run, opt, random.fold_in(random.key(0), i), batch)
        if i in (100, 2000):
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 100
    assert not any(x.requires_grad for x in tt.tree_leaves(run))


def test_meta_learning_matches_finite_differences():
    module = MODELS["mlp"]().double()
    module[7].eval()  # its averages are detached, which finite differences would not respect
    apply, start, state = func.pure(module)
    data, step = batches("mlp"), step_of(apply)

    def final_loss(params, lr):
        opt = optimizer(lr)
        run = params, state, opt.init(params)
        for batch in data[:3]:
            run = step(*run, opt, None, batch)
        return F.cross_entropy(apply(run[0], state, data[3][0])[0], data[3][1])

    lr, direction = torch.tensor(0.05, dtype=torch.float64), tt.tree_map(torch.randn_like, start)
    by_params, by_lr = func.grad(final_loss, (0, 1))(start, lr)
    moved = [final_loss(start + h * direction, lr) for h in (1e-7, -1e-7)]
    torch.testing.assert_close(
        tt.tree_dot(by_params, direction), (moved[0] - moved[1]) / 2e-7, rtol=1e-4, atol=0
    )
    moved = [final_loss(start, lr + h) for h in (1e-7, -1e-7)]
    torch.testing.assert_close(by_lr, (moved[0] - moved[1]) / 2e-7, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_part_of_distilbert_is_fine_tuned_with_clipping_for_each_example(tmp_path):
    transformers = pytest.importorskip("transformers")
    name, load = (
        "distilbert/distilbert-base-uncased",
        transformers.AutoModelForSequenceClassification,
    )
    try:
        model = load.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    tokens = tokenizer(
        ["a fine film", "dull, and far too long", "lovely"], padding=True, return_tensors="pt"
    )
    batch = {
        "ids": tokens["input_ids"],
        "mask": tokens["attention_mask"],
        "label": torch.tensor([1, 0, 1]),
    }
    apply, params, state = func.pure(
        model,
        where=lambda path, _: "classifier" in path[0] or path[3:6] == ("5", "attention", "q_lin"),
    )

    def loss(params, rows):
        output, _ = apply(params, state, rows["ids"], attention_mask=rows["mask"])
        return F.cross_entropy(output.logits, rows["label"])

    clip, opt = optim.clip_by_norm(1.0), optim.sgd(0.05)
    each = tt.vmap(lambda row: func.grad(loss)(params, tt.stack([row])))(tt.tag(batch, "example"))
    clipped = clip.update(each, clip.init(params), params)[0]

    trained = [model.get_parameter(key) for key in params.to_dict()]
    for i, found in enumerate(tt.untag(clipped)):
        output = model(batch["ids"][i : i + 1], attention_mask=batch["mask"][i : i + 1])
        grads = torch.autograd.grad(
            F.cross_entropy(output.logits, batch["label"][i : i + 1]), trained
        )
        norm = torch.stack([grad.norm() for grad in grads]).norm()
        assert norm > 1
        torch.testing.assert_close(found.values(), [g / norm for g in grads], rtol=1e-3, atol=1e-6)

    tuned = tt.apply_updates(
        params, opt.update(clipped.mean("example"), opt.init(params), params)[0]
    )
    assert loss(tuned, batch) < loss(params, batch)
    apply.module(tuned, state).save_pretrained(tmp_path)
    reloaded = load.from_pretrained(tmp_path)(batch["ids"], attention_mask=batch["mask"]).logits
    torch.testing.assert_close(F.cross_entropy(reloaded, batch["label"]), loss(tuned, batch))

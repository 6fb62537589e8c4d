"""Greedy generation and attribution with a real language model, against each prompt alone."""

import pytest
import torch
import transformers

import treetensor as tt
from treetensor import func

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "Thank you very", "One, two, three, four,", "Dogs"]
STEPS = 6
STOPS = (".", ",")


class Prompt(tt.TensorWrapper):
    ids: torch.Tensor
    mask: torch.Tensor
    tokens: list
    number: int = tt.field(batch=0)
    saliency: torch.Tensor | None = None


@pytest.fixture(scope="module")
def gpt():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    return tokenizer, model.eval().requires_grad_(False)


def next_logits(model, embeddings, mask):
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    inputs = {"inputs_embeds": embeddings, "attention_mask": mask, "position_ids": positions}
    return model(**inputs, logits_to_keep=1).logits[:, -1]


def generate(tokenizer, model, active):
    finished = []
    for step in range(STEPS):
        ids = next_logits(model, model.transformer.wte(active.ids), active.mask).argmax(-1)
        tokens = tokenizer.convert_ids_to_tokens(ids)
        new = Prompt(ids, torch.ones_like(active.mask[:, 0]), tokens, active.number)
        new = active[-1].replace(**new.to_dict())
        active = tt.cat([active, tt.stack([new], 1)], 1)
        done = torch.tensor([token in STOPS or step == STEPS - 1 for token in tokens])
        finished.append(active.select_active(done))
        active = active.select_active(~done)
        if not active.number:
            break
    joined = tt.pad(finished, side="left")
    return joined.slice_batch(torch.tensor(joined.number).argsort())


def attribute(model, texts):
    """The gradient of each last token's logit by the embeddings before it."""

    def score(context):
        logits = next_logits(model, context.saliency, context.mask)
        return logits.gather(1, texts.ids[:, -1:]).sum()

    context = texts.replace(saliency=model.transformer.wte(texts.ids))[:-1]
    return context.replace(saliency=func.grad(score)(context).saliency.norm(dim=-1))


def alone(tokenizer, model, prompt):
    """The same job in plain torch, with no padding and no wrapper."""
    ids = tokenizer(prompt)["input_ids"]
    for _ in range(STEPS):
        embeddings = model.transformer.wte(torch.tensor([ids])).requires_grad_()
        best, token = model(inputs_embeds=embeddings, logits_to_keep=1).logits[0, -1].max(0)
        ids.append(int(token))
        if tokenizer.convert_ids_to_tokens(ids[-1]) in STOPS:
            break
    return ids, torch.autograd.grad(best, embeddings)[0][0].norm(dim=-1)


def test_each_row_equals_its_prompt_run_alone(gpt, tmp_path):
    tokenizer, model = gpt
    rows = []
    for number, prompt in enumerate(PROMPTS):
        ids = torch.tensor(tokenizer(prompt)["input_ids"])
        rows.append(Prompt(ids, ids >= 0, tokenizer.convert_ids_to_tokens(ids), number))
    texts = generate(tokenizer, model, tt.pad(rows, side="left"))
    result = {"texts": texts, "scores": attribute(model, texts)}
    tt.save(result, tmp_path / "result.safetensors")
    loaded = tt.load(tmp_path / "result.safetensors")
    assert loaded == result

    generated = set()
    for prompt, given, row in zip(PROMPTS, rows, tt.unstack(loaded), strict=True):
        ids, saliency = alone(tokenizer, model, prompt)
        text, scores = (part[part.mask] for part in row.values())
        assert text.ids.tolist() == ids
        assert text.tokens == tokenizer.convert_ids_to_tokens(ids)
        assert scores.tokens == text.tokens[:-1]
        torch.testing.assert_close(scores.saliency, saliency, rtol=1e-3, atol=1e-3)
        generated.add(len(ids) - len(given.ids))
    assert len(generated) > 1, "rows must finish at different steps"

"""Fine-tune a pretrained language model with LoRA, gradient checkpointing and keyed dropout."""

import gc
import weakref

import peft
import pytest
import torch
import transformers

import treetensor as tt
from treetensor import func, optim, random

NAME = "distilbert/distilgpt2"


@pytest.mark.slow
def test_distilgpt2_learns_a_sentence(tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        base = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    base.activation_checkpointing_enable()
    options = {"r": 4, "lora_alpha": 32, "lora_dropout": 0.1, "fan_in_fan_out": True}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    apply, params, state = func.pure(model)
    theirs = {x.data_ptr() for x in model.parameters()}
    assert all(x.data_ptr() in theirs for x in state.values()), "the backbone was copied"
    ids = tokenizer("The tree is a purple tensor", return_tensors="pt").input_ids
    opt = optim.adam(0.01)
    opt_state = opt.init(params)

    def loss(params, state, key):
        output, state = random.seeded(apply.train())(key, params, state, ids, labels=ids)
        return output.loss, state

    keys = random.split(random.key(0), 10)
    assert loss(params, state, keys[0])[0] != loss(params, state, keys[1])[0]
    gc.disable()
    try:
        for key in keys:
            grads, state = func.grad(loss, has_aux=True)(params, state, key)
            updates, opt_state = opt.update(grads, opt_state, params)
            old = [weakref.ref(x.untyped_storage()) for x in params.values()]
            params = tt.apply_updates(params, updates)
            assert not any(x.requires_grad for x in tt.tree_leaves((params, state, opt_state)))
            assert not any(storage() is not None for storage in old)
    finally:
        gc.enable()

    tt.save(params.to_dict(), tmp_path / "adapter.safetensors")
    loaded = apply.load(model.state_dict() | tt.load(tmp_path / "adapter.safetensors"))
    options = {
        "max_length": ids.shape[1],
        "do_sample": False,
        "pad_token_id": tokenizer.eos_token_id,
    }
    prompt = {"input_ids": ids[:, :2], "attention_mask": torch.ones_like(ids[:, :2])}
    tokens, _ = apply.method("generate")(*loaded, **prompt, **options)
    assert tokenizer.decode(tokens[0]) == "The tree is a purple tensor"

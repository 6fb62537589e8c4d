"""transformers' outputs and caches."""

import dataclasses
import re

import pytest
import torch
from torch.testing import assert_close
from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel, StaticCache
from transformers.modeling_outputs import BaseModelOutput, MoeModelOutputWithPast

import treetensor as tt
from treetensor import func

IDS = torch.tensor([[1, 2], [3, 4], [5, 6]])


@pytest.fixture(scope="module")
def model():
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 4, "n_positions": 8, "vocab_size": 8}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def cache_field(output):
    """The name of the field that holds the cache, which depends on the version."""
    return "cache" if "cache" in list(output) else "past_key_values"


def cache_of(output):
    return output[cache_field(output)]


CHANGES = {
    "detach": tt.tree_detach,
    "index": lambda x: tt.tree_index(x, [2, 0]),
    "cat": lambda x: tt.cat([x, tt.tree_index(x, slice(1))]),
    "restack": lambda x: tt.stack(tt.unstack(x)[::-1]),
    "where": lambda x: tt.tree_where([True, False, False], x, tt.tree_index(x, [2, 2, 1])),
    "vmap": func.vmap(lambda x: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_generation_goes_on_from_the_changed_cache(model, change):
    output = model(IDS)
    changed, ids = CHANGES[change]((output, IDS))
    assert tt.tree_allclose(changed, model(ids), atol=1e-6)
    step = model(ids[:, :1], **{cache_field(changed): cache_of(changed)}).logits
    assert_close(step, model(torch.cat([ids, ids[:, :1]], 1)).logits[:, -1:])
    assert cache_of(output).get_seq_length() == 2


def test_casts_reach_the_cache(model):
    layer = cache_of(tt.tree_to(tt.tree_detach(model(IDS)), torch.half)).layers[1]
    assert (layer.values.dtype, layer.values.requires_grad) == (torch.half, False)


@pytest.mark.parametrize(
    "call", [lambda x: tt.tree_index(x, (slice(None), -1)), tt.tree_sum, lambda x: tt.tag(x, "row")]
)
def test_what_a_cache_cannot_follow_is_refused_with_code_that_works(model, call):
    output = model(IDS)
    with pytest.raises(tt.StructureError, match="use_cache=False") as caught:
        call(output)
    fix = re.search("`(tt.tree_at.*?)`", str(caught.value))[1]
    found = call(eval(fix, {"tt": tt, "tree": output}))
    assert_close(tt.tree_leaves(found), tt.tree_leaves(call(output.logits)))


def test_a_static_cache_is_refused_with_code_that_works(model):
    output = model(IDS, **{cache_field(model(IDS)): StaticCache(model.config, max_cache_len=4)})
    with pytest.raises(tt.StructureError, match=r"use_cache=False.*cache.reorder_cache\(rows\)"):
        tt.tree_index(output, [2, 0, 1])
    assert_close(tt.tree_index(model(IDS, use_cache=False), [2]).logits, output.logits[[2]])
    keys = cache_of(output).layers[0].keys.clone()
    cache_of(output).reorder_cache(torch.tensor([2, 0, 1]))
    assert_close(cache_of(output).layers[0].keys, keys[[2, 0, 1]])


def test_outputs_pair_by_field():
    x = torch.ones(2)
    a, b = BaseModelOutput(x, hidden_states=(x,)), BaseModelOutput(x, attentions=(x,))
    for call in (lambda: tt.tree_map(torch.add, a, b), lambda: tt.cat([a, b])):
        with pytest.raises(tt.StructureError, match="hidden_states"):
            call()


def test_an_integer_field_survives_updates_and_partition():
    output = BaseModelOutput(torch.arange(2), hidden_states=torch.ones(2))
    gradient = func.grad(lambda o: o.hidden_states.sum())(output)
    stepped = tt.apply_updates(output, gradient)
    assert [x.tolist() for x in stepped.to_tuple()] == [[0, 1], [2, 2]]
    assert tt.tree_allclose(tt.combine(*tt.partition(output)), output)


def test_the_jacobian_of_a_lone_field_stays_in_it():
    jacobian = func.jacrev(lambda p: BaseModelOutput(2 * p["w"]))({"w": torch.ones(2)})
    assert_close(jacobian.last_hidden_state["w"], 2 * torch.eye(2))


def test_a_field_whose_rows_are_tokens_is_not_cut_as_a_batch():
    output = MoeModelOutputWithPast(torch.ones(3, 2, 4), router_logits=(torch.ones(6, 8),))
    with pytest.raises(tt.StructureError, match=r"replace\(output, router_logits=None\)"):
        tt.tree_index(output, [2, 0])
    output = dataclasses.replace(output, router_logits=None)
    assert tt.tree_index(output, [2, 0]).last_hidden_state.shape == (2, 2, 4)


def test_a_tokenizers_output_becomes_a_struct_and_is_padded():
    s = tt.TensorStruct(BatchEncoding({"input_ids": IDS, "attention_mask": IDS > 1}))
    assert s.keys() == ["input_ids", "attention_mask"] and s["input_ids"] is IDS
    rows = [BatchEncoding({"input_ids": ids}) for ids in ([1], [2, 3])]
    assert_close(tt.pad(rows, 7), {"input_ids": torch.tensor([[1, 7], [2, 3]])})

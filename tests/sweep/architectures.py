"""Tiny real architectures from transformers' configs, each with a builder and a batch.

`loss_of(ARCHITECTURES[name].build()(**ARCHITECTURES[name].batch()))` is a loss to train.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import peft
import torch
import transformers

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"num_key_value_heads": 2, "head_dim": 8, "attention_dropout": 0.1}
BART = {
    "decoder_start_token_id": 1,
    "max_position_embeddings": 32,
    **{f"{half}_layers": 2 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 32 for half in ("encoder", "decoder")},
}
T5 = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 1}
EXPERTS = {**HEADS, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
PATCHES = {"image_size": 16, "patch_size": 8}
WAVES = {
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (4, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
}


class Architecture(NamedTuple):
    family: str
    build: Callable[[], torch.nn.Module]
    batch: Callable[[], dict[str, torch.Tensor]]


def loss_of(output):
    return output.loss


def text():
    ids, mask = torch.randint(3, 32, (2, 8)), torch.ones(2, 8, dtype=torch.long)
    mask[1, 6:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def classified(name, *shape):
    return lambda: {name: torch.randn(4, *shape), "labels": torch.tensor([0, 1, 1, 0])}


def sentences():
    return text() | {"labels": torch.tensor([0, 1])}


def speech():
    return {"input_features": torch.randn(2, 4, 16), "labels": torch.randint(3, 32, (2, 5))}


def build(head, model_type, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # some import torch.jit.script
        config = transformers.AutoConfig.for_model(model_type, **settings)
        return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def with_lora(make, *targets):
    def adapted():
        options = {"r": 2, "lora_alpha": 2, "lora_dropout": 0.1, "init_lora_weights": False}
        return peft.get_peft_model(make(), peft.LoraConfig(target_modules=targets, **options))

    return adapted


ARCHITECTURES: dict[str, Architecture] = {}


def add(family, head, batch, shared, **models):
    for name, settings in models.items():
        make = functools.partial(build, head, name, **(shared | settings))
        ARCHITECTURES[name] = Architecture(family, make, batch)


add(
    "text",
    "CausalLM",
    text,
    SIZES | TOKENS,
    gpt2={},
    gpt_neox={"hidden_dropout": 0.1},
    gptj={"rotary_dim": 4},
    opt={"ffn_dim": 32, "word_embed_proj_dim": 16, "layerdrop": 0.3},
    bloom={"hidden_dropout": 0.1},
    falcon={},
    llama=HEADS,
    mistral=HEADS | {"sliding_window": 4},
    qwen3=HEADS,
    gemma2=HEADS,
    phi3={},
    xglm={"ffn_dim": 32},
    ctrl={"dff": 32},
)
add(
    "text",
    "MaskedLM",
    text,
    SIZES | TOKENS,
    bert={},
    roberta={},
    distilbert={"hidden_dim": 32},
    electra={"embedding_size": 8},
    modernbert={"cls_token_id": 1, "sep_token_id": 2},
    longformer={"attention_window": 4},
    reformer={
        "attn_layers": ["local", "local"],
        "attention_head_size": 8,
        "feed_forward_size": 32,
        "axial_pos_shape": (2, 4),
        "axial_pos_embds_dim": (8, 8),
        "local_attn_chunk_length": 4,
        # It seeds its dropout from the operating system, so no two runs would agree.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    **{"deberta-v2": {}},
)
add("text", "SequenceClassification", sentences, SIZES | TOKENS, albert={"embedding_size": 8})
add(
    "text",
    "SequenceClassification",
    sentences,
    {"vocab_size": 32, "d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 32},
    funnel={"block_sizes": [1, 1]},
    xlnet={"n_layer": 2},
)
add(
    "encoder-decoder",
    "Seq2SeqLM",
    text,
    {"vocab_size": 32, "d_model": 16} | TOKENS,
    t5=T5 | {"num_layers": 2, "num_heads": 2},
    longt5=T5 | {"num_layers": 2, "num_heads": 2, "local_radius": 3},
    bart=BART,
    marian=BART | {"decoder_vocab_size": 32},
    pegasus=BART,
    m2m_100=BART,
)
add(
    "experts",
    "CausalLM",
    text,
    SIZES | TOKENS | EXPERTS,
    mixtral={"num_local_experts": 4, "router_jitter_noise": 0.1, "output_router_logits": True},
    qwen2_moe={"num_experts": 4, "shared_expert_intermediate_size": 16},
    olmoe={"num_experts": 4},
    granitemoe={"num_local_experts": 4},
    gpt_oss={"num_local_experts": 4},
)
add(
    "experts",
    "Seq2SeqLM",
    text,
    {"vocab_size": 32, "d_model": 16, "num_experts": 4} | TOKENS,
    switch_transformers=T5
    | {"num_layers": 2, "num_heads": 2}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    **{"nllb-moe": BART | {"encoder_sparse_step": 2, "decoder_sparse_step": 2}},
)
add(
    "state-space",
    "CausalLM",
    text,
    {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2} | TOKENS,
    mamba={"state_size": 4},
    falcon_mamba={"state_size": 4},
    mamba2={"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    jamba=SIZES
    | {"num_key_value_heads": 2, "num_experts": 2, "use_mamba_kernels": False}
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    # In stock torch too, its cache breaks the backward pass, and eval() rescales its weights.
    rwkv={"rescale_every": 0, "use_cache": False},
    recurrent_gemma=SIZES | {"block_types": ["recurrent", "attention"], "lru_width": 16},
)
add(
    "vision",
    "ImageClassification",
    classified("pixel_values", 3, 16, 16),
    {},
    vit=SIZES | PATCHES | {"hidden_dropout_prob": 0.1},
    beit=SIZES | PATCHES | {"use_relative_position_bias": True},
    dinov2=SIZES | PATCHES | {"drop_path_rate": 0.2},
    swin={
        "image_size": 16,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [1, 2],
        "window_size": 2,
    },
    resnet={"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    convnext={"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "drop_path_rate": 0.2},
    mobilenet_v1={"depth_multiplier": 0.02, "output_stride": 8},
)
add(
    "vision",
    "ImageClassification",
    classified("pixel_values", 3, 64, 64),
    {"architectures": ["LevitForImageClassification"], "image_size": 64, "key_dim": [8] * 3},
    levit={"hidden_sizes": [16] * 3, "num_attention_heads": [1] * 3, "depths": [1] * 3},
)
add(
    "audio",
    "AudioClassification",
    classified("input_values", 128),
    SIZES | WAVES,
    wav2vec2={},
    hubert={},
    wavlm={},
    **{
        "wav2vec2-conformer": {
            "position_embeddings_type": "rotary",
            "conv_depthwise_kernel_size": 3,
        }
    },
)
add(
    "audio",
    "SpeechSeq2Seq",
    speech,
    {"vocab_size": 32, "d_model": 16} | TOKENS | BART,
    whisper={"num_mel_bins": 4, "max_source_positions": 8, "dropout": 0.1},
)
for base, *targets in [("llama", "q_proj", "v_proj"), ("t5", "q", "v"), ("bert", "query")]:
    _, make, batch = ARCHITECTURES[base]
    ARCHITECTURES[f"{base}+lora"] = Architecture("adapters", with_lora(make, *targets), batch)

"""Ling 3.0: Kimi Linear's layers, with bounded decays, rotation and gated attention."""

from typing import Any

from jax_metal_ops.models.checkpoints.families import _shared as shared
from jax_metal_ops.models.checkpoints.families import kimi_linear
from jax_metal_ops.models.checkpoints.keys import Keys, rope_keys
from jax_metal_ops.models.checkpoints.layout import Layout
from jax_metal_ops.models.config import HybridConfig
from jax_metal_ops.nn.mixers.delta import KimiDeltaAttentionConfig
from jax_metal_ops.nn.mixers.mla import LatentAttentionConfig
from jax_metal_ops.nn.moe import MoEConfig

# Ling 2.6 has the same `model_type`, and another mixer.
_ARCHITECTURES = (["BailingMoeV3ForCausalLM"], ["BailingHybridForCausalLM"])


def read_config(keys: Keys) -> HybridConfig:
    keys.only("architectures", *_ARCHITECTURES)
    for key in ("no_kda_lora", "rope_interleave", "moe_router_enable_expert_bias"):
        keys.only(key, True)
    for key in ("use_mla_nope", "value_norm", "up_proj_norm", "use_nGPT", "scale_router_input"):
        keys.only(key, False)
    keys.only("score_function", "sigmoid")
    keys.only("num_key_value_heads", keys.size("num_attention_heads"))
    basics, layers = shared.read_basics(keys), shared.layer_numbers(keys)
    group, dense = keys.size("layer_group_size", 6), keys.size("first_k_dense_replace", 2, least=0)
    default = [shared.LINEAR if (layer + 1) % group else shared.FULL for layer in layers]
    meanings = {shared.LINEAR: _read_delta(keys, basics), shared.FULL: _read_latents(keys, basics)}
    mixers = keys.per_layer("layer_types", meanings, default)
    default = ["dense" if layer < dense else "sparse" for layer in layers]
    sparse = keys.per_layer("mlp_layer_types", {"dense": False, "sparse": True}, default)
    return HybridConfig(
        **basics,
        mixers=mixers,
        mlps=[_read_experts(keys, layer) if sparse[layer] else "swiglu" for layer in layers],
        mlp_size=keys.size("intermediate_size"),
    )


def _read_delta(keys: Keys, basics: dict[str, Any]) -> KimiDeltaAttentionConfig:
    bound = keys.check.number("kda_lower_bound", keys.get("kda_lower_bound", -5.0))
    if bound >= 0:
        keys.check.refuse("kda_lower_bound", "be negative", bound)
    return KimiDeltaAttentionConfig(
        basics["hidden_size"],
        basics["num_heads"],
        # transformers overwrites `head_dim` as it saves.
        key_dim=keys.size(keys.spelled("linear_head_dim", "head_dim"), 128),
        conv_size=keys.size("short_conv_kernel_size", 4),
        epsilon=basics["norm_epsilon"],
        low_rank=False,
        decay_bound=-bound if keys.flag("kda_safe_gate", True) else None,
        check=keys.check,
    )


def _read_latents(keys: Keys, basics: dict[str, Any]) -> LatentAttentionConfig:
    rope, rotated = rope_keys(keys), keys.size("qk_rope_head_dim", 64)
    rope.only(rope.spelled("rope_type", "type"), "default")
    return LatentAttentionConfig(
        basics["hidden_size"],
        basics["num_heads"],
        latent_dim=keys.size("kv_lora_rank", 512),
        head_dim=keys.size("qk_nope_head_dim", 128) + rotated,
        shared_key_dim=rotated,
        value_dim=keys.size("v_head_dim", 128),
        query_latent_dim=keys.optional_size("q_lora_rank"),
        rope_theta=(rope if "rope_theta" in rope else keys).number("rope_theta", 6e6),
        output_gate=True,
        use_bias=basics["attention_bias"],
        check=keys.check,
    )


def _read_experts(keys: Keys, layer: int) -> MoEConfig:
    def limit(key: str) -> float | None:
        limits = keys.entries(key, [0 for _ in shared.layer_numbers(keys)])
        if len(limits) != keys.size("num_hidden_layers"):
            keys.check.refuse(key, "have an entry for each layer", len(limits))
        return keys.check.positive(key, limits[layer]) if limits[layer] else None

    size = keys.size("moe_intermediate_size")
    shared_count = keys.size(keys.spelled("n_shared_experts", "num_shared_experts"), 1)
    return MoEConfig(
        keys.size("hidden_size"),
        size,
        keys.size(keys.spelled("num_local_experts", "num_experts")),
        keys.size(keys.spelled("num_experts_per_token", "num_experts_per_tok"), 8),
        scoring="sigmoid",
        renormalize=keys.flag(keys.spelled("moe_renormalize", "norm_topk_prob"), True),
        routed_scale=keys.number("routed_scaling_factor", 2.5),
        selection_bias=True,
        num_groups=keys.size(keys.spelled("num_expert_group", "n_group"), 8),
        top_groups=keys.size("topk_group", 4),
        shared_features=size * shared_count,
        limit=limit("expert_swiglu_limit_list"),
        shared_limit=limit("share_expert_swiglu_limit_list"),
        check=keys.check,
    )


def lay_out(layout: Layout, config: HybridConfig) -> None:
    layout.keep_plain("embed", "head")
    tables = ("word_embeddings", "embed_tokens")
    for layer, kind in shared.lay_out_layers(layout, config, tables=tables):
        shared.lay_out_norms(layer)
        is_renamed = layer.has("self_attn.g_proj.weight")
        mixer = layer.within("self_attn" if is_renamed else "attention", "mixer")
        if kind == "kda":
            shared.lay_out_split_delta(mixer, outputs=("o_proj", "dense"))
            mixer.modules(f_proj="decay_up", g_proj="gate_up")
            mixer.array("A_log", "A_log")
            mixer.keep_plain("beta_proj")
        else:
            kimi_linear.lay_out_latents(mixer, config)
            mixer.modules(g_proj="gate_proj", **{mixer.spelled("dense", "o_proj"): "out_proj"})
            mixer.keep_plain(
                "q_down", "q_proj", "kv_down", "shared_k_proj", "k_proj", "v_proj", "gate_proj"
            )
        mlp = layer.within("mlp", "mlp")
        if mlp.holds("router"):
            shared.lay_out_experts(mlp)
            shared.lay_out_swiglu(mlp.within("shared_experts", "shared_expert"))
            bias = "gate.e_score_correction_bias"
            mlp.array(bias if mlp.has(bias) else "gate.expert_bias", "selection_bias")
            mlp.keep_plain("router")
        else:
            shared.lay_out_swiglu(mlp)


def mlx_settings(config: HybridConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"architectures": _ARCHITECTURES[0], "rope_scaling": None}
    for delta in config.modules("kda").values():
        settings["head_dim"] = delta.key_dim
    for latents in config.modules("mla").values():
        settings |= {"q_lora_rank": latents.query_latent_dim, "rope_theta": latents.rope_theta}
    for moe in config.modules("moe").values():
        settings |= {"num_experts": moe.num_experts, "num_experts_per_tok": moe.top_k}
        settings |= {
            "n_group": moe.num_groups,
            "moe_shared_expert_intermediate_size": moe.hidden_features,
        }
        settings["num_shared_experts"] = moe.shared_features // moe.hidden_features
    return settings

"""The configs of the EAGLE-3 drafters, and of checkpoints with other MTP layers than the oracle's own."""

from oracle_models import MLA, MODELS, PREDICTING, QWEN_YARN, heads

SPECS = MODELS | PREDICTING
AUX = "eagle_aux_hidden_state_layer_ids"


def eagle3(target, depths, *parts, module="layers.0", tables=(), **fields):
    """`depths` are the layers passed at each auxiliary hidden state, however the config spells them."""
    config = {key: SPECS[target]["config"][key] for key in ("vocab_size", "hidden_size")}
    config |= dict(
        num_hidden_layers=1, intermediate_size=192, rms_norm_eps=1e-2, max_position_embeddings=8192
    )
    for part in (*parts, fields):
        config |= part
    return {
        f"{target}-eagle3": dict(target=target, config=config, depths=depths, module=module, tables=tables)
    }


LLAMA = dict(architectures=["LlamaForCausalLMEagle3"], model_type="llama", head_dim=64)
LLAMA |= dict(rope_parameters=QWEN_YARN | dict(mscale=1.0, mscale_all_dim=1.0))
LATENT = MLA | heads(4) | dict(architectures=["Eagle3DeepseekV2ForCausalLM"], model_type="kimi_k2")
LATENT |= dict(rope_parameters=LLAMA["rope_parameters"] | dict(beta_fast=1), n_routed_experts=384)

# Those in Llama's style for a target with an MTP layer really predict.
EAGLES = eagle3("dense-mtp", [0, 1, 2], LLAMA, heads(4), {AUX: [0, 1, 2]}, module="midlayer")
EAGLES |= eagle3(
    "hybrid-mtp", [0, 2], LLAMA, heads(4), eagle_config={AUX: [0, 2]}, norm_before_residual=False
)
EAGLES |= eagle3(
    "kimi_k25",
    [0, 1, 2],
    LATENT,
    {AUX: [0, 1, 2]},
    fc_norm=True,
    norm_output=True,
    tables=["embed_tokens", "lm_head"],
)
EAGLES |= eagle3(
    "glm_moe_dsa", [2, 3, 4], LATENT, eagle_config={AUX: [1, 2, 3]}, draft_vocab_size=300, tables=["lm_head"]
)
EAGLES |= eagle3(
    "qwen2-odd",
    [0, 1, 3],
    LLAMA,
    heads(4, 2),
    {AUX: [0, 1, 3]},
    norm_before_fc=True,
    norm_before_residual=True,
    draft_vocab_size=101,
    tables=["lm_head"],
)

# `layer` turns the target's config into that of one MTP layer alone.
HY_V4_LAYER = dict(num_hidden_layers=1, indexer_types=["full"], mlp_layer_types=["sparse"])
HY_V4_LAYER |= dict(layer_types=["deepseek_sparse_attention"])
MTPS = {
    "dense-3-mtp": dict(target="dense-mtp", layers=3, layer=PREDICTING["dense-mtp"]["mtp"], shares=False),
    "hybrid-2-mtp": dict(target="hybrid-mtp", layers=2, layer=PREDICTING["hybrid-mtp"]["mtp"], shares=False),
    "sparse-shared-mtp": dict(
        target="sparse-mtp", layers=1, layer=PREDICTING["sparse-mtp"]["mtp"], shares=True
    ),
    "hy_v4-mtp": dict(target="hy_v4", layers=1, layer=HY_V4_LAYER, shares=True),
}
DRAFTERS = EAGLES | MTPS

"""The small Kimi K3 is spelled as the published one, and is served as vLLM users serve that."""

import json
import random
import re
import shutil

import pytest
from parity import AS_IDS, drafting
from serving import Server
from test_kimi_k3_chat import write_tokenizer

VLLM_OPTIONS = """--tensor-parallel-size 8 --decode-context-parallel-size 8 --kv-cache-dtype fp8
--enable-prefix-caching --enforce-eager --max-num-seqs 20 --max-model-len 1048576
--gpu-memory-utilization 0.82 --load-format fastsafetensors --moe-backend auto --language-model-only
--trust-remote-code --enable-auto-tool-choice --tool-call-parser kimi_k3 --reasoning-parser kimi_k3"""
DRAFTER_OPTIONS = dict(attention_backend="TRITON_MLA", kv_cache_dtype="auto")
DRAFTER_OPTIONS |= dict(draft_sample_method="probabilistic", rejection_sample_method="block")

# The language model's tensors in the published model.safetensors.index.json, with N for every number.
OF_LAYERS = """{input,post_attention}_layernorm.weight {self_attention,mlp}_res_{norm,proj}.weight
self_attn.{A_log,dt_bias} self_attn.{q,k,v}_conv1d.weight self_attn.{q,k,v,b,f_a,f_b,g,o}_proj.weight
self_attn.{o_norm,q_a_layernorm,kv_a_layernorm,q_a_proj,q_b_proj,kv_a_proj_with_mqa,kv_b_proj}.weight
{mlp,block_sparse_moe.shared_experts}.{gate,up,down}_proj.weight
block_sparse_moe.gate.{weight,e_score_correction_bias}
block_sparse_moe.experts.N.w{1,2,3}.weight_{packed,scale}
block_sparse_moe.routed_expert_{down_proj,norm,up_proj}.weight"""
PUBLISHED = ["lm_head.weight", "model.{embed_tokens,norm,output_attn_res_norm,output_attn_res_proj}.weight"]
PUBLISHED += [f"model.layers.N.{pattern}" for pattern in OF_LAYERS.split()]


def expand(pattern):
    if not (match := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", pattern)):
        return [pattern]
    return [match[1] + choice + rest for choice in match[2].split(",") for rest in expand(match[3])]


def test_the_tensors_have_the_published_names(oracle):
    """Latens reads every one of them, or it would refuse the checkpoint."""
    content = (oracle / "kimi_k3" / "model.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    names = {re.sub(r"\.\d+\.", ".N.", name) for name in header if name.startswith("language_model.")}
    assert names == {f"language_model.{name}" for pattern in PUBLISHED for name in expand(pattern)}


@pytest.mark.device
def test_a_long_prompt_is_hit_under_all_of_vllms_options(build_dir, oracle, device, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(oracle / "kimi_k3" / name, tmp_path)
    write_tokenizer(tmp_path)
    flags = [*VLLM_OPTIONS.split(), "--device", device]
    flags += drafting("dspark", 2, model=str(oracle / "kimi_k3-dspark"), **DRAFTER_OPTIONS)
    prompt = random.Random(0).choices(range(5, 512), k=14000)
    with Server(build_dir, tmp_path, *flags) as server:
        fields = dict(max_tokens=6, temperature=1, seed=1, logprobs=1, ignore_eos=True) | AS_IDS
        replies = [server.complete(prompt, **fields) for _ in range(3)]
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
        chat = server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=8, seed=1
        )
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 13999, 13999]
    first, *resent = (max(r["choices"][0]["logprobs"]["top_logprobs"][0].values()) for r in replies)
    assert resent == 2 * [pytest.approx(first, abs=0.05)]
    assert chat["choices"][0]["message"]["reasoning"]  # the chat format leaves the model thinking

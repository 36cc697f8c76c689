#include "engine/vllm_flags.h"

#include "base/json.h"
#include "base/util.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

typedef struct rule {
    const char *names; /* between spaces. After a flag's name, "=" stands for a value and "..." for several */
    const char *harmless; /* values, between bars, that ask for nothing; "false" and an empty one always do */
    const char *reason;   /* why any other value is refused; NULL if all are without effect */
} rule;

static const rule FLAGS[] = {
    {"runner= convert= task=", "auto|generate|none", "Latens only generates text"},
    {"pooler-config= diffusion-config= mm-encoder-only enable-prompt-embeds io-processor-plugin=", "",
     "Latens only generates text from text"},
    {"enable-lora lora-modules... default-mm-loras=", "",
     "LoRA adapters are not implemented; merge them into the checkpoint"},
    {"logits-processors... model-class-overrides= reasoning-parser-plugin= tool-parser-plugin= "
     "scheduler-cls= worker-cls= worker-extension-cls= middleware=",
     "auto", "Latens runs no Python code"},
    {"tokenizer-mode=", "auto|hf|slow|deepseek_v32|deepseek_v4|glm5_next|hy_v4|kimi_k3",
     "that tokenizer is not implemented"},
    {"config-format= hf-config-path=", "auto|hf",
     "Latens reads the checkpoint's own config.json; change it with --hf-overrides"},
    {"rope-scaling= rope-theta= disable-sliding-window", "", "change the config with --hf-overrides"},
    {"quantization-config= kv-cache-dtype-skip-layers...", "",
     "--quantization and --kv-cache-dtype apply to all layers"},
    {"logprobs-mode=", "raw_logprobs", "log-probabilities are the model's own"},
    {"masked-token-ids... watermark-config= enable-trace-replay", "",
     "that change to sampling is not implemented"},
    {"enable-return-routed-experts return-sampling-mask aux-output-config= "
     "per-request-spec-decode-metrics=",
     "none", "replies cannot carry that"},
    {"enable-sleep-mode weight-transfer-config= model-share-config= checkpoint-prepare-on-startup", "",
     "weights are loaded once, from files, and stay"},
    {"spec-method= spec-model= spec-tokens=", "", "give it in --speculative-config"},
    {"dcp-kv-cache-interleave-size=", "1", "give it as --cp-kv-cache-interleave-size"},
    {"prefill-context-parallel-size=", "1",
     "prompts are not divided among further ranks; use --decode-context-parallel-size"},
    {"data-parallel-rank= data-parallel-start-rank= node-rank= headless "
     "headless-client-handshake-address= data-parallel-hybrid-lb data-parallel-external-lb "
     "data-parallel-multi-port-external-lb",
     "0", "on several machines, start one command under mpirun or srun"},
    {"nnodes=", "1", "on several machines, start one command under mpirun or srun"},
    {"distributed-executor-backend=", "mp|uni|ray", "ranks are started by mpirun or srun"},
    {"enable-elastic-ep enable-fault-tolerance ec-transfer-config=", "", "the ranks are fixed at the start"},
    {"device-ids=", "", "choose GPUs with CUDA_VISIBLE_DEVICES"},
    {"offload-group-size=", "0", "use --cpu-offload-gb"},
    {"kv-offloading-backend=", "native", "use --kv-pool for a store"},
    {"ec-events-config=", "", "there is no encoder cache"},
    {"default-chat-template-kwargs= enable-per-request-metrics enable-prompt-token-ids max-tokenize-tokens= "
     "return-tokens-as-token-ids enable-force-include-usage exclude-tools-when-tool-choice-none "
     "trust-request-chat-template",
     "", "it is a flag of `latens serve`"},
    {"chat-template-content-format=", "auto|string", "templates get content as one string"},
    {"response-role=", "assistant", "replies are the assistant's"},
    {"reasoning-effort-map= anthropic-disabled-thinking-effort=", "auto",
     "an effort maps to the nearest that the model has"},
    {"tool-server= tool-strict-level=", "auto",
     "tools are run by the client, which also says which are strict"},
    {"tokens-only grpc grpc-port= uds=", "", "Latens serves its HTTP routes on --host and --port"},
    {"ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh "
     "allow-credentials",
     "0", "use a proxy in front for TLS and cookies"},
    {"allowed-methods= allowed-headers=", "[\"*\"]", "only origins can be narrowed"},
    {"max-num-queued-tokens=", "", "use --max-num-queued-reqs and --max-body-bytes"},
    {"otlp-traces-endpoint=", "", "traces are not implemented; see /metrics"},
    /* Images, audio and video. */
    {"allowed-local-media-path= allowed-media-domains... disable-chunked-mm-input "
     "disable-mm-preprocessor-cache ec-manager-config= enable-flash-late-interaction enable-mm-embeds "
     "encoder-cache-size= interleave-mm-strings language-model-only limit-mm-per-prompt= media-io-kwargs= "
     "mm-device-do-normalize mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= "
     "mm-encoder-fp8-scale-save-every-wrap mm-encoder-fp8-scale-save-margin= "
     "mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb= "
     "mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= mm-processor-kwargs= "
     "mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb= mm-tensor-ipc= mm-tensor-refs-config= "
     "skip-mm-profiling trust-request-mm-kwargs video-pruning-method= video-pruning-rate="},
    /* Settings of features that are themselves refused. */
    {"cohere-format= cohere-is-reasoning-model collect-detailed-traces... cpu-offload-params... "
     "data-parallel-address= data-parallel-backend= data-parallel-coordinator-startup-timeout-seconds= "
     "data-parallel-rpc-port= data-parallel-supervisor-port= dp-supervisor-probe-failure-threshold= "
     "dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-sync-interval= "
     "elastic-ep-max-dp-size= enable-cumem-allocator enable-lora-embedding-modules "
     "enable-mixed-moe-lora-format enable-moe-shared-loras enable-nccl-comm-suspend "
     "enable-tower-connector-lora fault-tolerance-config= fully-sharded-loras lora-dtype= "
     "lora-split-k-reduction= lora-target-modules... master-addr= master-port= max-cpu-loras= "
     "max-expert-lora-rank= max-lora-cls-labels= max-lora-rank= max-loras= offload-backend= "
     "offload-num-in-group= offload-params... offload-prefetch-step= sleep-mode-backend= "
     "sleep-mode-offload-cudagraph sleep-preserve-parameter-names... specialize-active-lora"},
    /* Logs, metrics and Python's web server. */
    {"aggregate-engine-logging api-server-count= cudagraph-metrics custom-histogram-buckets= "
     "disable-access-log-for-endpoints= disable-fastapi-docs disable-frontend-multiprocessing "
     "disable-log-stats disable-uvicorn-access-log enable-layerwise-nvtx-tracing enable-log-deltas "
     "enable-log-outputs enable-log-requests enable-logging-iteration-details enable-mfu-metrics "
     "enable-offline-docs enable-prompt-tokens-details enable-request-id-headers "
     "enable-scale-out enable-server-load-tracking enable-tokenizer-info-endpoint "
     "endpoint-plugin-stop-timeout= fail-on-environ-validation fingerprint-mode= fingerprint-value= "
     "h11-max-header-count= h11-max-incomplete-event-size= jit-monitor-mode= jit-monitor-verbose "
     "kv-cache-metrics kv-cache-metrics-sample= log-config-file= log-error-stack log-level= "
     "logging-config= max-log-len= profiler-config= ray-workers-use-nsight renderer-num-workers= "
     "show-hidden-metrics-for-version= sse-keep-alive-interval= uvicorn-log-level= watchdog-config="},
    /* Loading. */
    {"allow-deprecated-quantization code-revision= enable-ep-weight-filter ignore-patterns... "
     "max-parallel-loading-workers= model-impl= model-loader-extra-config= pt-load-map-location= "
     "release-weight-page-cache safetensors-load-strategy= safetensors-prefetch-block-size= "
     "safetensors-prefetch-num-threads= shuffle-safetensors-files trust-remote-code use-tqdm-on-load"},
    /* Kernels, compilation and communication. */
    {"additional-config= all2all-backend= all2all-timeout-seconds= attention-config= compilation-config= "
     "cpu-distributed-timeout-seconds= cuda-graph-sizes... cudagraph-capture-sizes... "
     "dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= dcp-comm-backend= "
     "dcp-q-replicate disable-cascade-attn disable-nccl-for-dp-synchronization "
     "distributed-timeout-seconds= enable-batch-sharded-sampling enable-dbo enable-eplb "
     "enable-flashinfer-autotune enable-hc-sp enable-mamba-cache-stochastic-rounding "
     "enable-mamba-shared-prefix-checkpoint enable-reasoning enable-shm-tensor-arena engram-config= "
     "eplb-config= expert-placement-strategy= gdn-prefill-backend= guided-decoding-backend= "
     "ir-op-priority= kda-decode-backend= kda-prefill-backend= kernel-config= linear-backend= "
     "mamba-backend= mamba-block-size= mamba-cache-dtype= mamba-cache-mode= mamba-cache-philox-rounds= "
     "mamba-prefill-backend= mamba-ssm-cache-dtype= mamba-ssu-algorithm= max-cudagraph-capture-size= "
     "max-seq-len-to-capture= moe-backend= monokernel num-redundant-experts= numa-bind numa-bind-cpus... "
     "numa-bind-nodes... optimization-level= performance-mode= reasoning-config= replayssm-buffer-len= "
     "sparse-indexer-topk-backend= structured-outputs-config= ubatch-size= use-fp64-gumbel use-replayssm"},
    /* Scheduling and the cache. */
    {"async-scheduling async-scheduling-depth= cache-aware-admission-threshold= "
     "cache-aware-admission-window= calculate-kv-scales disable-async-output-proc "
     "disable-hybrid-kv-cache-manager enable-chunked-prefill enable-extensible-kv-cache "
     "enable-prefill-hold kv-sharing-fast-prefill long-prefill-token-threshold= "
     "long-prefill-token-threshold-adaptive max-async-kv-loads-per-step= max-long-partial-prefills= "
     "max-num-active-seqs= max-num-inflight-kv-loads= max-num-partial-prefills= max-num-scheduled-tokens= "
     "num-gpu-blocks-override= num-scheduler-steps= pp-microbatch-min-tokens= preemption-mode= "
     "prefill-hold-max-wait= prefill-hold-ttft-weight= prefill-schedule-interval= "
     "prefix-caching-hash-algo= prefix-match-unit= scheduler-reserve-full-isl stream-interval= "
     "swa-bounded-replay swap-space= use-v2-block-manager watermark="},
};

/* Keys of JSON flags that are otherwise without effect. */
static const rule KEYS[] = {
    {"attention-config.use_non_causal", "", "attention is causal"},
    {"structured-outputs-config.disable_any_whitespace "
     "structured-outputs-config.disable_additional_properties "
     "structured-outputs-config.enable_in_reasoning",
     "", "a constraint follows the schema alone, and starts after the reasoning"},
    {"structured-outputs-config.reasoning_parser_plugin", "", "Latens runs no Python code"},
    {"reasoning-config.reasoning_start_str reasoning-config.reasoning_end_str", "<think>|</think>",
     "reasoning lies between its parser's own tags"},
};

static const rule VARIABLES[] = {
    {"VLLM_USE_MODELSCOPE VLLM_MODEL_REDIRECT_PATH", "0|False",
     "a model is a folder or a repository of the Hub, whose mirror HF_ENDPOINT names"},
    {"VLLM_DP_SIZE", "1", "the flags set the layout of ranks"},
    {"VLLM_DP_RANK VLLM_PP_LAYER_PARTITION", "0", "the flags set the layout of ranks"},
    {"VLLM_PLUGINS", "", "Latens runs no Python code"},
    {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY VLLM_TEST_FORCE_LOAD_FORMAT", "",
     "use --load-format dummy for benchmarks"},
    {"VLLM_SKIP_MODEL_NAME_VALIDATION", "0|False", "list the names with --served-model-name"},
    {"VLLM_ENFORCE_STRICT_TOOL_CALLING", "1|true|True", "strict tools are always enforced"},
    {"VLLM_HTTP_MAX_REQUEST_BODY_SIZE VLLM_MAX_N_SEQUENCES", "",
     "use --max-body-bytes and --max-num-queued-reqs"},
    {"VLLM_MAX_TOKENIZE_TOKENS", "0", "use --max-tokenize-tokens"},
};

/* In capitals, since vLLM takes most of them in any case. */
static const char *const IGNORED_VALUES[][2] = {
    {"load-format", "HF FASTSAFETENSORS INSTANTTENSOR RUNAI_STREAMER"},
    {"attention-backend",
     "FLASH_ATTN FLASH_ATTN_DIFFKV TRITON_ATTN TRITON_ATTN_DIFFKV TRITON_FLASH_ATTN ROCM_ATTN "
     "ROCM_SEGMENTED_ATTN ROCM_RDNA_ATTN ROCM_AITER_MLA ROCM_AITER_TRITON_MLA ROCM_AITER_FA "
     "ROCM_AITER_MLA_SPARSE XPU_MLA_SPARSE XPU_ATTN TORCH_SDPA FLASHINFER FLASHINFER_TS TRITON_FLASHINFER "
     "FLASHINFER_MLA TOKENSPEED_MLA FLASHINFER_MLA_SPARSE FLASHINFER_MLA_SPARSE_SM120 "
     "FLASHINFER_MLA_SPARSE_SM90 TRITON_MLA CUTLASS_MLA FLASHMLA FLASHMLA_SPARSE FLASHMLA_SPARSE_DSV4 "
     "FLASHINFER_MLA_SPARSE_DSV4 ROCM_FLASHMLA_SPARSE_DSV4 FLASHMLA_SPARSE_DSV41 "
     "FLASHINFER_MLA_SPARSE_DSV41 ROCM_FLASHMLA_SPARSE_DSV41 FLASHMLA_MEGA_ATTN_DSV41 B12X FLASH_ATTN_MLA "
     "FLASH_ATTN_MLA_SPARSE FLASH_ATTN_MLA_SPARSE_FA4 MINIMAX_M3_SPARSE CUTLASS_MSA TRITON_MSA STEP5_DSA "
     "NEMOTRON_SHORTCUT_SDSA CAKE KIMI_K3_KV_BALANCED_MLA FLEX_ATTENTION HPC_ATTN ROCM_AITER_UNIFIED_ATTN "
     "CPU_ATTN CPU_MLA AMX_MLA TURBOQUANT ROCM_OCTAVE ULTRAQUANT"},
};

static const char *const SHORT_FORMS[][2] = {
    {"ac", "attention-config"},
    {"asc", "api-server-count"},
    {"cc", "compilation-config"},
    {"dc", "diffusion-config"},
    {"dp", "data-parallel-size"},
    {"dpa", "data-parallel-address"},
    {"dpb", "data-parallel-backend"},
    {"dpe", "data-parallel-external-lb"},
    {"dph", "data-parallel-hybrid-lb"},
    {"dpl", "data-parallel-size-local"},
    {"dpm", "data-parallel-multi-port-external-lb"},
    {"dpn", "data-parallel-rank"},
    {"dpp", "data-parallel-rpc-port"},
    {"dpr", "data-parallel-start-rank"},
    {"n", "nnodes"},
    {"O", "optimization-level"},
    {"pcp", "prefill-context-parallel-size"},
    {"r", "node-rank"},
};

/* What follows `name` in a list of names, or NULL if it is not listed. */
static const char *find_name(const char *names, const char *name) {
    size_t length = strlen(name);
    for (const char *at = names; length && (at = strstr(at, name)); at++)
        if ((at == names || at[-1] == ' ') && strchr(" =.", at[length]) && !strpbrk(name, " ="))
            return at + length;
    return NULL;
}

static const rule *find_rule(const rule *rules, size_t count, const char *name) {
    for (const rule *r = rules; r < rules + count; r++)
        if (find_name(r->names, name))
            return r;
    return NULL;
}

static const char *refusal(const rule *r, const char *value) {
    if (!r || !r->reason || !*value || lt_is_one_of(value, "false|null|[]|{}") ||
        lt_is_one_of(value, r->harmless))
        return NULL;
    return r->reason;
}

lt_flag_kind lt_vllm_flag_kind(const char *name) {
    const rule *r = find_rule(FLAGS, LT_COUNT(FLAGS), name);
    if (!r)
        return LT_FLAG_UNKNOWN;
    char next = *find_name(r->names, name);
    return next == '=' ? LT_FLAG_VALUE : next == '.' ? LT_FLAG_LIST : LT_FLAG_SWITCH;
}

const char *lt_vllm_flag_name(const char *name) {
    for (size_t i = 0; i < LT_COUNT(SHORT_FORMS); i++)
        if (strcmp(name, SHORT_FORMS[i][0]) == 0)
            return SHORT_FORMS[i][1];
    return name;
}

static const char *refusal_of_keys(const char *name, json_object *object) {
    json_object_iter field;
    json_object_object_foreachC(object, field) {
        char path[128];
        snprintf(path, sizeof path, "%s.%s", name, field.key);
        const char *reason = refusal(find_rule(KEYS, LT_COUNT(KEYS), path),
                                     field.val ? json_object_get_string(field.val) : "");
        if (reason)
            return reason;
    }
    return NULL;
}

const char *lt_vllm_flag_refusal(const char *name, const char *value) {
    const char *reason = refusal(find_rule(FLAGS, LT_COUNT(FLAGS), name), value);
    if (reason || value[strspn(value, " \t\r\n")] != '{')
        return reason;
    json_object *object = NULL;
    reason = lt_json_parse(value, strlen(value), &object, NULL) == LATENS_OK ? refusal_of_keys(name, object)
                                                                             : "its value is not valid JSON";
    json_object_put(object);
    return reason;
}

const char *lt_vllm_variable_refusal(const char *name, const char *value) {
    return refusal(find_rule(VARIABLES, LT_COUNT(VARIABLES), name), value);
}

bool lt_vllm_value_is_ignored(const char *name, const char *value) {
    char capitals[64] = {0};
    for (size_t i = 0; value[i] && i + 1 < sizeof capitals; i++)
        capitals[i] = (char)toupper((unsigned char)value[i]);
    for (size_t i = 0; i < LT_COUNT(IGNORED_VALUES); i++)
        if (strcmp(name, IGNORED_VALUES[i][0]) == 0)
            return find_name(IGNORED_VALUES[i][1], capitals) != NULL;
    return false;
}

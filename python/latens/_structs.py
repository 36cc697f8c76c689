"""The structs of include/latens, field for field."""

import ctypes
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from typing import Any

MAX_LOGPROBS = 20


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Error(ctypes.Structure):
    _fields_ = _fields(status=c_int32, param=c_char * 64, message=c_char * 768)


LogFunction = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p)


class Observer(ctypes.Structure):
    _fields_ = _fields(user=c_void_p, log=LogFunction, progress=c_void_p)


class Conversation(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, messages=c_char_p, tools=c_char_p, variables=c_char_p)
    _fields_ += _fields(
        add_generation_prompt=c_bool,
        continue_final_message=c_bool,
        trust_special_tokens=c_bool,
        token_limit=c_size_t,
        reasoning_effort=c_char_p,
        declare_tools=c_bool,
        cache_salt=c_char_p,
        cache_salt_length=c_size_t,
    )


class Prompt(ctypes.Structure):
    _fields_ = _fields(text=c_void_p, text_length=c_size_t, tokens=POINTER(c_int32), token_count=c_size_t)
    _fields_ += _fields(stable_count=c_size_t)


class ReplyFormat(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, tool_call_parser=c_char_p, reasoning_parser=c_char_p)
    _fields_ += _fields(has_special_tokens=c_bool, held_call_bytes=c_size_t)


class Part(ctypes.Structure):
    _fields_ = _fields(kind=c_int32, complete=c_bool, text=c_void_p, length=c_size_t)


class Demands(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, schema=c_char_p, requires_call=c_bool, function=c_char_p)
    _fields_ += _fields(single_call=c_bool, regex=c_char_p, choices=POINTER(c_char_p), choice_count=c_size_t)
    _fields_ += _fields(has_thinking_budget=c_bool, thinking_token_budget=c_int32)
    _fields_ += _fields(allowed_functions=POINTER(c_char_p), allowed_function_count=c_size_t)


class MarkerToken(ctypes.Structure):
    _fields_ = _fields(id=c_int32, text=c_char * 64)


class MarkerTokens(ctypes.Structure):
    _fields_ = _fields(items=MarkerToken * 12)


class Reasoning(ctypes.Structure):
    _fields_ = _fields(is_open=c_bool, open=c_char * 64, close=c_char * 64 * 2, tokens=MarkerTokens)


class Plan(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, device_bytes=c_uint64, weight_bytes=c_uint64, workspace_bytes=c_uint64)
    _fields_ += _fields(
        cache_bytes=c_uint64, cache_tokens=c_uint64, token_bytes=c_uint64, state_bytes=c_uint64
    )
    _fields_ += _fields(step_bytes=c_uint64, expert_bytes=c_uint64, max_model_len=c_int32, block_size=c_int32)
    _fields_ += _fields(max_num_seqs=c_int32, max_num_batched_tokens=c_int32, num_speculative_tokens=c_int32)
    _fields_ += _fields(attended_tokens=c_int32, attended_bytes=c_uint64, model_weight_bytes=c_uint64)
    _fields_ += _fields(window_bytes=c_uint64, window_tokens=c_int32, graphs=c_int32, graph_bytes=c_uint64)
    _fields_ += _fields(offloaded_bytes=c_uint64, expert_cache_bytes=c_uint64)


class EngineInfo(ctypes.Structure):
    _fields_ = _fields(
        folder=c_char_p, model_type=c_char_p, device=c_char_p, device_name=c_char_p, dtype=c_char_p
    )
    _fields_ += _fields(
        attention_backend=c_char_p, vocab_size=c_int32, tokenizer=c_void_p, plan=POINTER(Plan)
    )
    _fields_ += _fields(data_parallel_size=c_int32, caches_prefixes=c_bool)


class LogitBias(ctypes.Structure):
    _fields_ = _fields(token=c_int32, bias=c_float)


class Request(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, user=c_void_p, prompt=POINTER(c_int32), prompt_count=c_size_t)
    _fields_ += _fields(stable_count=c_size_t, cache_salt=c_char_p, cache_salt_length=c_size_t)
    _fields_ += _fields(max_tokens=c_int32, min_tokens=c_int32, ignore_eos=c_bool)
    _fields_ += _fields(stop_token_ids=POINTER(c_int32), stop_token_count=c_size_t)
    _fields_ += _fields(stop=POINTER(c_char_p), stop_count=c_size_t, reasoning=Reasoning)
    _fields_ += _fields(include_stop_str_in_output=c_bool, skip_special_tokens=c_bool)
    _fields_ += _fields(temperature=c_float, top_p=c_float, min_p=c_float, top_k=c_int32)
    _fields_ += _fields(presence_penalty=c_float, frequency_penalty=c_float, repetition_penalty=c_float)
    _fields_ += _fields(
        logit_bias=POINTER(LogitBias), logit_bias_count=c_size_t, has_seed=c_bool, seed=c_uint64
    )
    _fields_ += _fields(logprobs=c_int32, prompt_logprobs=c_int32, constraint=c_void_p, n=c_int32)
    _fields_ += _fields(priority=c_int64, awaits_store=c_bool)
    _fields_ += _fields(logprob_token_ids=POINTER(c_int32), logprob_token_count=c_size_t)
    _fields_ += _fields(allowed_token_ids=POINTER(c_int32), allowed_token_count=c_size_t)
    _fields_ += _fields(bad_words=POINTER(c_char_p), bad_word_count=c_size_t, data_parallel_rank=c_int32)
    _fields_ += _fields(use_beam_search=c_bool, length_penalty=c_float)


class Alternative(ctypes.Structure):
    _fields_ = _fields(token=c_int32, logprob=c_float)


class Logprobs(ctypes.Structure):
    _fields_ = _fields(token=c_int32, logprob=c_float, top_count=c_int32)
    _fields_ += _fields(top_tokens=c_int32 * MAX_LOGPROBS, top_logprobs=c_float * MAX_LOGPROBS, rank=c_int32)


class Output(ctypes.Structure):
    _fields_ = _fields(id=c_uint64, user=c_void_p, tokens=POINTER(c_int32), token_count=c_size_t)
    _fields_ += _fields(logprobs=POINTER(Logprobs), text=c_void_p, text_length=c_size_t)
    _fields_ += _fields(prompt_logprobs=POINTER(Logprobs))
    _fields_ += _fields(finish=c_int32, stop_string=c_char_p, stop_token=c_int32, error=POINTER(Error))
    _fields_ += _fields(prompt_count=c_size_t, cached_count=c_size_t, generated_count=c_size_t)
    _fields_ += _fields(queue_seconds=c_double, first_token_seconds=c_double, seconds=c_double, index=c_int32)
    _fields_ += _fields(parted_at=c_int32, tokens_beyond=c_int32, data_parallel_rank=c_int32)
    _fields_ += _fields(text_tokens=POINTER(c_int32))
    _fields_ += _fields(alternatives=POINTER(Alternative), prompt_alternatives=POINTER(Alternative))


class PrefixCacheConfig(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, page_count=c_int32, page_size=c_int32)


class Sequence(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, tokens=POINTER(c_int32), token_count=c_size_t)
    _fields_ += _fields(salt=c_char_p, salt_length=c_size_t)


class LeaseInfo(ctypes.Structure):
    _fields_ = _fields(token_count=c_size_t, cached_count=c_size_t, published_count=c_size_t)
    _fields_ += _fields(pages=POINTER(c_int32), page_count=c_size_t, copy_from=c_int32, copy_to=c_int32)


class KvCache(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, format=c_int32, page_count=c_int32, page_size=c_int32)
    _fields_ += _fields(kv_heads=c_int32, key_dim=c_int32, value_dim=c_int32, latent=c_bool)
    _fields_ += _fields(key_scale=c_float, value_scale=c_float, page_bytes=c_int64, data=c_void_p)


class CacheUpdateArgs(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, cache=c_void_p, tokens=c_int32, dtype=c_int32)
    _fields_ += _fields(
        keys=c_void_p, values=c_void_p, key_stride=c_int64, value_stride=c_int64, slots=c_void_p
    )
    _fields_ += _fields(stream=c_void_p, workspace=c_void_p, workspace_bytes=c_size_t)


class Batch(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, sequences=c_int32, max_queries=c_int32, query_starts=c_void_p)
    _fields_ += _fields(lengths=c_void_p, page_tables=c_void_p, table_width=c_int32, non_causal=c_bool)
    _fields_ += _fields(table_stride=c_int64)


class AttendArgs(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, cache=c_void_p, batch=c_void_p, tokens=c_int32, heads=c_int32)
    _fields_ += _fields(dtype=c_int32, scale=c_float, queries=c_void_p, output=c_void_p)
    _fields_ += _fields(query_stride=c_int64, output_stride=c_int64, lse=c_void_p, sinks=c_void_p)
    _fields_ += _fields(indices=c_void_p, index_counts=c_void_p, top_k=c_int32)
    _fields_ += _fields(positive_empty_lse=c_bool, backend=c_char_p)
    _fields_ += _fields(stream=c_void_p, workspace=c_void_p, workspace_bytes=c_size_t)
    _fields_ += _fields(window=c_int32, soft_cap=c_float, alibi_slopes=c_void_p)

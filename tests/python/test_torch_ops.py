"""The two custom operations and the modules built on them, eager and compiled."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch_reference as reference
from torch_reference import assert_close

import latens
from latens.attention import Attention, Batch, KVCache, LatentAttention, forward_context

pytestmark = pytest.mark.device

PAGES, PAGE_SIZE, HEADS, NOPE, ROPE, LATENT, TOP_K = 12, 16, 4, 32, 64, 512, 8
TABLES = [[7, 2, 9, 4], [1, 11, 5, 3], [10, 6, 8, -1]]
KINDS = ["grouped", "grouped with options", "dense with options", "dense", "sparse"]
HOPPER_KINDS = KINDS[-2:]
WINDOW, SOFT_CAP = 7, 0.5


@pytest.fixture(autouse=True)
def plain_torch():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad():
        yield


@pytest.fixture(params=[0, 1], ids=["fastest", "portable"])
def backend(request, device, has_hopper):
    if device == "cuda" and request.param == 0 and not has_hopper:
        pytest.skip("needs sm_90")
    return {"cpu": ["cpu", "reference"], "cuda": ["hopper", "cuda"]}[device][request.param]


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def step_fields(spans, device, padding=0):
    """For each sequence's range of new positions."""
    slots = [
        t[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE
        for t, span in zip(TABLES, spans, strict=False)
        for p in span
    ]
    return dict(
        lengths=integers([span.stop for span in spans], device),
        page_tables=integers(TABLES[: len(spans)], device),
        slots=integers(slots + [-1] * padding, device),
        query_starts=integers([sum(map(len, spans[:i])) for i in range(len(spans) + 1)], device),
    )


class Block(torch.nn.Module):
    def __init__(self, kind, name):
        super().__init__()
        self.kind, _, self.varied = kind.partition(" ")
        options = dict(sliding_window=WINDOW, logits_soft_cap=SOFT_CAP) if self.varied else {}
        if self.kind == "grouped":
            self.attention = Attention(name, kv_heads=2, key_dim=64, **options)
            self.widths = [HEADS * 64, 128, 128]
        else:
            self.attention = LatentAttention(name, latent_dim=LATENT, rope_dim=ROPE, scale=0.1, **options)
            self.widths = [HEADS * (NOPE + ROPE), ROPE, LATENT]
        self.project = torch.nn.Linear(HEADS * 64, sum(self.widths))
        self.up = torch.nn.Parameter(torch.randn(HEADS * (NOPE + 64), LATENT) * LATENT**-0.5)
        self.sinks, self.slopes = torch.randn(HEADS), torch.rand(HEADS)

    def parts(self, x):
        query, key, value = self.project(x).split(self.widths, 1)
        if self.kind == "grouped":
            key, value = key.unflatten(1, (2, 64)), value.unflatten(1, (2, 64))
        return query.unflatten(1, (HEADS, -1)), key, value

    def forward(self, x, indices):
        query, key, value = self.parts(x)
        options = dict(sinks=self.sinks, alibi_slopes=self.slopes) if self.varied else {}
        if self.kind == "grouped":
            return self.attention(query, key, value, **options).flatten(1)
        if self.kind == "sparse":
            options = dict(indices=indices, sinks=self.sinks)
        return self.attention(query, value, key, self.up, **options).flatten(1)

    def whole_sequence(self, x, indices):
        """In the expanded form, without a cache."""
        query, key, value = self.parts(x)
        seen, options = reference.causal(len(x), len(x)), ()
        if self.kind != "grouped":
            nope, value = (
                (value.double() @ self.up.double().T).unflatten(1, (HEADS, -1)).split([NOPE, 64], -1)
            )
            key = torch.cat([nope, key[:, None].expand(-1, HEADS, -1)], -1)
        if self.kind == "sparse":
            seen, options = seen & reference.listed(indices, torch.tensor([TOP_K]), len(x)), [self.sinks]
        if self.varied:
            seen &= reference.distances(len(x), len(x)) < WINDOW
            options = self.sinks, SOFT_CAP, reference.alibi(self.slopes, len(x), len(x))
        return reference.attend(query, key, value, seen, self.attention.scale, *options)[0].flatten(1)


class Model(torch.nn.Module):
    def __init__(self, kinds, device, dtype):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(kind, f"layers.{i}") for i, kind in enumerate(kinds))
        self.to(device, dtype)
        self.device, self.dtype = device, dtype
        for block in self.blocks:
            block.sinks, block.slopes = block.sinks.to(device), block.slopes.to(device)

    def forward(self, x, indices):
        for block in self.blocks:
            x = x + block(x, indices)
        return x

    def caches(self):
        caches = {
            b.attention.name: b.attention.allocate_cache(PAGES, PAGE_SIZE, self.dtype, self.device)
            for b in self.blocks
        }
        for cache in caches.values():
            cache.pages.fill_(torch.nan)
        return caches

    def inputs(self, tokens):
        """The indices include -1, and positions that their query cannot see."""
        indices = torch.rand(tokens, 24).argsort()[:, :TOP_K].int() - 1
        return torch.randn(tokens, HEADS * 64).to(self.device, self.dtype), indices.to(self.device)


def model_for(backend, device):
    return Model(
        HOPPER_KINDS if backend == "hopper" else KINDS,
        device,
        torch.bfloat16 if device == "cuda" else torch.float32,
    )


STEPS = [
    [range(17), range(5)],
    [range(17, 18), range(5, 40), range(3)],
    [range(18, 19), range(40, 41), range(3, 4)],
    [range(19, 23), range(41, 41), range(4, 6)],
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_chunks_equal_whole_sequences(device, backend, kind, dtype):
    if backend == "hopper" and (kind not in HOPPER_KINDS or dtype == torch.float32):
        backend = "auto"
    model = Model([kind], device, dtype)
    (block,), caches, sequences = model.blocks, model.caches(), [model.inputs(41) for _ in TABLES]
    expected = [block.whole_sequence(*sequence) for sequence in sequences]
    for padding, spans in enumerate(STEPS):

        def new(arrays, spans=spans, padding=padding):
            return torch.cat(
                [*(a[s.start : s.stop] for a, s in zip(arrays, spans, strict=False)), arrays[0][:padding] * 0]
            )

        batch = Batch(**step_fields(spans, device, padding), max_queries=max(map(len, spans)))
        with forward_context(caches, batch, backend):
            assert_close(block(*map(new, zip(*sequences, strict=True))), new(expected))


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "both ways"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "window, alibi", [(1, False), (12, False), (None, True), (5, True), (2**31 - 1, True)]
)
def test_window_and_alibi_equal_sdpa_with_freed_pages(device, window, alibi, dtype, causal):
    rows, queries = 60, 9
    query, (key, value) = torch.randn(queries, HEADS, 64).to(dtype), torch.randn(2, rows, 2, 64).to(dtype)
    slopes = 2 ** -torch.arange(1.0, HEADS + 1) if alibi else torch.zeros(HEADS)
    seen = (reference.distances(queries, rows) < (window or rows)) & (
        reference.causal(queries, rows) | (not causal)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (query, key, value)),
        attn_mask=reference.alibi(slopes, queries, rows).transpose(0, 1).masked_fill(~seen, -torch.inf),
        enable_gqa=True,
    )

    layer = Attention("a", kv_heads=2, key_dim=64, sliding_window=window)
    cache, fields = layer.allocate_cache(PAGES, PAGE_SIZE, dtype, device), step_fields([range(rows)], device)
    behind = int(seen.any(0).int().argmax())
    stored = torch.cat([key, value], 1).flatten(1).to(device)
    cache.pages.fill_(torch.nan).flatten(0, 1)[fields["slots"][behind:]] = stored[behind:]
    fields["page_tables"][0, : behind // PAGE_SIZE] = -1
    with forward_context({"a": cache}, Batch(**fields | dict(slots=None, query_starts=None), causal=causal)):
        output = layer(
            *(x[-queries:].to(device) for x in (query, key, value)),
            alibi_slopes=slopes.to(device) if alibi else None,
        )
    assert_close(output, expected.transpose(0, 1))


def test_wrong_options_are_named(device):
    layer = LatentAttention("a", latent_dim=LATENT, rope_dim=ROPE, scale=0.1)
    caches = {"a": layer.allocate_cache(PAGES, PAGE_SIZE, torch.bfloat16, device)}
    query, output = (torch.zeros(3, HEADS, dim, dtype=torch.bfloat16, device=device) for dim in (576, 512))
    indices, slopes = integers([[0]] * 3, device), torch.ones(HEADS, device=device)
    faults = [(dict(sliding_window=window), "'sliding_window'") for window in (0, -1, 2**32 + 4)]
    faults += [(dict(logits_soft_cap=cap), "'logits_soft_cap'") for cap in (-1, 1e-60, torch.inf, torch.nan)]
    faults += [(dict(alibi_slopes=wrong), "'alibi_slopes'") for wrong in (slopes[1:], slopes.bfloat16())]
    faults += [
        (dict(indices=indices, sliding_window=4), "'indices'.*'window'"),
        (dict(indices=indices, logits_soft_cap=30), "'indices'.*'soft_cap'"),
        (dict(indices=indices, alibi_slopes=slopes), "'indices'.*'alibi_slopes'"),
    ]
    batch = Batch(**step_fields([range(3)], device))
    for options, message in faults:
        with forward_context(caches, batch), pytest.raises(latens.ArgumentError, match=message):
            torch.ops.latens.attention(query, output, "a", 0.1, **options)
    with forward_context(caches, batch, "hopper"), pytest.raises(latens.ArgumentError, match="'backend'"):
        torch.ops.latens.attention(query, output, "a", 0.1, logits_soft_cap=30)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=str)
def test_fp8_rows_are_vllms(device, backend, dtype):
    rows, query = torch.randn(20, 576).bfloat16(), torch.randn(20, HEADS, 576).bfloat16().to(device)
    packed, values = reference.pack_ds_mla(rows)
    if dtype != torch.uint8:
        packed = (rows.float() / 0.25).to(dtype)
        values = packed.float() * 0.25
    pages = torch.zeros(PAGES, 2, PAGE_SIZE, packed.shape[1], dtype=torch.uint8, device=device)[:, 1]
    cache = KVCache(pages.view(dtype), key_dim=576, value_dim=512, latent=True, key_scale=0.25)
    fields, output, rows = step_fields([range(20)], device), query.new_empty(20, HEADS, 512), rows.to(device)
    with forward_context({"a": cache}, {"a": Batch(**fields)}, backend):
        torch.ops.latens.attention(
            query, output, "a", 0.05, torch.ops.latens.cache_update(rows[:, 512:], rows[:, :512], "a")
        )
    assert torch.equal(pages.flatten(0, 1)[fields["slots"]].cpu(), packed.view(torch.uint8))
    assert_close(
        output,
        reference.attend(query, values[:, None], values[:, None, :512], reference.causal(20, 20), 0.05)[0],
    )


@pytest.mark.parametrize("kind", HOPPER_KINDS)
def test_values_out_of_range_stay_inside_the_cache(device, backend, kind):
    model = Model([kind], device, torch.bfloat16)
    (block,), (x, indices) = model.blocks, model.inputs(20)
    memory = torch.full((PAGES + 2, PAGE_SIZE, 576), torch.nan, dtype=torch.bfloat16, device=device)
    caches = {"layers.0": KVCache(memory[1:-1].zero_(), key_dim=576, value_dim=512, latent=True)}

    def run(**changes):
        fields = step_fields([range(20)], device) | {
            name: integers(value, device) for name, value in changes.items()
        }
        with forward_context(caches, Batch(**fields), backend):
            return block(x, indices)

    assert not run(slots=[PAGES * PAGE_SIZE, -2, 2**31 - 1, -(2**31)] * 5).any()
    assert not memory[1:-1].any() and memory[[0, -1]].isnan().all()
    good = run()
    for page in (PAGES, -1, 2**31 - 1):
        assert not run(page_tables=[[page, 2]]).any()
        cut = run(page_tables=[[7, page]])
        assert_close(cut[:16], good[:16])
        assert cut.isfinite().all()
    assert run(lengths=[2**31 - 1]).isfinite().all() and not run(lengths=[-(2**31)]).any()
    for starts in ([0, 21], [1, 20], [0, -1], [-(2**31), 2**31 - 1]):
        assert not run(query_starts=starts).any()


@pytest.fixture
def call(device):
    """Runs one latent layer, with some of its arguments changed."""

    def run(name="a", backend="auto", **changes):
        shapes = dict(
            query=(3, HEADS, 576), output=(3, HEADS, 512), key=(3, 64), value=(3, 512), pages=(PAGES, 16, 576)
        )
        a = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()} | step_fields(
            [range(3)], device
        )
        a |= dict(indices=integers([[0, 1]] * 3, device), index_counts=integers([1] * 3, device))
        a |= dict(sinks=torch.zeros(HEADS, device=device), scale=1.0)
        a |= {name: change(a[name]) for name, change in changes.items()}
        cache = KVCache(a["pages"], key_dim=576, value_dim=512, latent=True)
        batch = Batch(**{field: a[field] for field in ("lengths", "page_tables", "slots", "query_starts")})
        with forward_context({"a": cache}, batch, backend):
            order = torch.ops.latens.cache_update(a["key"], a["value"], name)
            torch.ops.latens.attention(
                a["query"], a["output"], name, a["scale"], order, a["indices"], a["index_counts"], a["sinks"]
            )

    run()
    return run


def test_a_wrong_tensor_is_named(call, device):
    faults = dict(
        dtype=torch.Tensor.half,
        shape=lambda x: x[None],
        strides=lambda x: x.repeat_interleave(2, -1)[..., ::2],
    )
    metadata = ["page_tables", "slots", "query_starts"]
    tensors = [*metadata, "query", "output", "key", "value", "indices", "index_counts", "sinks"]
    for name in [*tensors, "pages"]:
        for fault, change in faults.items():
            with pytest.raises(latens.ArgumentError, match=f"'{name}'.*{fault}"):
                call(**{name: change})
    for name in tensors if device == "cuda" else metadata:
        with pytest.raises(ValueError, match=f"'{name}' must be on device"):
            call(**{name: lambda x: x.to("cpu" if device == "cuda" else "meta")})
    with pytest.raises(ValueError, match="'output'.*overlap"):
        call(output=lambda x: x[:1].expand(3, -1, -1))


def test_other_mistakes_are_named(call, device):
    for arguments, message in [
        (dict(name="b"), "'layer_name' is 'b'"),
        (dict(scale=lambda _: float("nan")), "'scale'"),
        (dict(pages=lambda x: x[:, :12]), "'page_size' must be a power of two"),
        (
            dict(
                query_starts=lambda _: None,
                lengths=lambda x: x.repeat(2),
                page_tables=lambda x: x.repeat(2, 1),
            ),
            "'query_starts'",
        ),
        (dict(indices=lambda x: x[:, :0]), "'indices'"),
        (dict(backend="fast"), "'backend' must be"),
        (dict(backend="hopper"), "'backend'.*cannot be used"),
    ]:
        with pytest.raises(latens.ArgumentError, match=message):
            call(**arguments)
    model = model_for("auto", device)
    with pytest.raises(latens.Error, match="'layers.0' was called outside .*forward_context"):
        model(*model.inputs(2))


def test_without_a_batch_attention_gives_zeros(device):
    model = model_for("auto", device)
    x, indices = model.inputs(5)
    with forward_context({}, None):
        assert torch.equal(model(x, indices), x)


def test_opcheck(device):
    layer = LatentAttention("a", latent_dim=LATENT, rope_dim=ROPE, scale=0.1)
    key, value, query, output = (
        torch.randn(3, *s, device=device) for s in [[64], [512], [HEADS, 576], [HEADS, 512]]
    )
    caches = {"a": layer.allocate_cache(PAGES, PAGE_SIZE, torch.float32, device)}
    with forward_context(caches, Batch(**step_fields([range(3)], device))):
        torch.library.opcheck(torch.ops.latens.cache_update, (key, value, "a"))
        sparse = (
            integers([[0, 1]] * 3, device),
            integers([1, 2, 2], device),
            torch.zeros(HEADS, device=device),
        )
        torch.library.opcheck(
            torch.ops.latens.attention, (query, output, "a", 0.1, key.new_empty(0), *sparse)
        )
        options = dict(alibi_slopes=torch.rand(HEADS, device=device), sliding_window=2, logits_soft_cap=30.0)
        torch.library.opcheck(torch.ops.latens.attention, (query, output, "a", 0.1), options)


def test_compiles_once_and_equals_eager(device, backend):
    """The caches start as NaN, so attention before its update would show."""
    torch.compiler.reset()
    model = model_for(backend, device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    caches = {model: model.caches(), compiled: model.caches()}
    for number, spans in enumerate(STEPS):
        inputs, results = model.inputs(sum(map(len, spans))), []
        for runner in caches:
            stance = torch.compiler.set_stance("fail_on_recompile" if number else "default")
            with stance, forward_context(caches[runner], Batch(**step_fields(spans, device)), backend):
                results.append(runner(*inputs))
        assert_close(*results)


def test_inductor_keeps_the_order_and_a_lone_update(device):
    layer = Attention("a", kv_heads=1, key_dim=64, logits_soft_cap=SOFT_CAP)
    caches = {name: layer.allocate_cache(PAGES, PAGE_SIZE, torch.float32, device) for name in "ab"}
    for cache in caches.values():
        cache.pages.fill_(torch.nan)

    @torch.compile(fullgraph=True)
    def step(query, key, value):
        torch.ops.latens.cache_update(key, value, "b")
        return layer(query, key, value)

    query, key, value = torch.randn(3, 5, 1, 64, device=device)
    with forward_context(caches, Batch(**step_fields([range(5)], device))):
        assert_close(
            step(query, key, value),
            reference.attend(query, key, value, reference.causal(5, 5), 1 / 8, soft_cap=SOFT_CAP)[0],
        )
    torch.testing.assert_close(caches["a"].pages, caches["b"].pages, equal_nan=True)


def test_replays_in_a_cuda_graph(device, backend):
    if device != "cuda":
        pytest.skip("needs --device cuda")
    torch.compiler.reset()
    model = model_for(backend, device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    steps = [[range(n, n + 1)] * 3 for n in range(WINDOW)]
    steps += [[range(WINDOW, WINDOW + queries) for queries in (3, 0, 1)]]
    fields, inputs = step_fields(steps[0], device, padding=1), model.inputs(4)
    caches, eager_caches, graph = model.caches(), model.caches(), torch.cuda.CUDAGraph()
    with forward_context(caches, Batch(**fields, max_queries=3), backend):
        compiled(*inputs)
        with torch.cuda.graph(graph):
            output = compiled(*inputs)
    for spans in steps:
        now = step_fields(spans, device, padding=4 - sum(map(len, spans)))
        for held, value in zip([*fields.values(), *inputs], [*now.values(), *model.inputs(4)], strict=True):
            held.copy_(value)
        graph.replay()
        with forward_context(eager_caches, Batch(**now, max_queries=3), backend):
            assert_close(output, model(*inputs))


def test_the_transformers_example_generates_what_transformers_does(device):
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    spec = importlib.util.spec_from_file_location(
        "example", Path(__file__).parents[2] / "examples/transformers_deepseek.py"
    )
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    sizes = dict(vocab_size=99, hidden_size=64, intermediate_size=64, q_lora_rank=32, initializer_range=0.1)
    sizes |= dict(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4, eos_token_id=None)
    model = DeepseekV3ForCausalLM(DeepseekV3Config(**sizes)).to(device).eval()
    first, second = torch.randint(99, (2, 21)).tolist()
    prompts = [first, second[:5], first[:11] + second]
    expected = [
        model.generate(torch.tensor([p], device=device), max_new_tokens=6)[0, -6:].tolist() for p in prompts
    ]

    engine = example.Engine(model, page_count=32, page_size=8)
    assert engine.generate(prompts[:2], 6) == expected[:2]
    assert engine.prefixes.lookup(prompts[2]) == 11
    assert engine.generate(prompts[2:], 6) == expected[2:]

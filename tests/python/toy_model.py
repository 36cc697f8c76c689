"""A random Llama with a tokenizer and a chat template, made without PyTorch. Its output is gibberish rich in
partial characters, which is what tests of the server and the command line need."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

BOS, EOS, TURN, POISON = range(4)  # the embedding of POISON is NaN
VOCAB_SIZE, WIDTH, MAX_LENGTH = 320, 64, 200_000

TEMPLATE = (
    "{{ bos_token }}{% if reasoning_effort %}effort {{ reasoning_effort }}\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|begin|>", "<|end|>", "<|turn|>", "<|poison|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "The quick brown fox jumps over the lazy dog, and then another naïve café owner says 你好世界 to it."
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", BOS)]
    )
    return tokenizer


def make_weights():
    random = np.random.default_rng(0)

    def matrix(rows, scale=WIDTH**-0.5):
        return (scale * random.standard_normal((rows, WIDTH))).astype(np.float32)

    projections = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    weights = {f"model.layers.0.{name}.weight": matrix(WIDTH) for name in projections}
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{name}.weight"] = np.ones(WIDTH, np.float32)
    embedding = weights["model.embed_tokens.weight"] = matrix(VOCAB_SIZE, 0.5)
    head = weights["lm_head.weight"] = matrix(VOCAB_SIZE, 0.4)
    # A constant feature keeps the special tokens from being generated unless a test biases them.
    embedding[:, 0] = 8
    head[:, 0] = 0
    head[: POISON + 1, 0] = -6
    head[POISON + 1 :] *= 2
    embedding[POISON] = np.nan
    return weights


def write_checkpoint(folder, template=TEMPLATE):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(make_weights(), folder / "model.safetensors")
    make_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


# Small and exact, so that a crowd gives the answers that requests get alone.
FLAGS = ["--device", "cpu", "--threads", "1", "--dtype", "float32", "--kv-cache-memory-bytes", "256M"]


def cut_into_pieces(text, corpus):
    """Short pieces that each occur once in `corpus`, so that they are also how `text` is tokenised. Only the
    first may begin like one of DeepSeek's control tokens."""
    for size in range(8, len(text) - 7):
        piece, rest = text[:size], text[size:]
        if corpus.count(piece) == corpus.count(rest) == 1 and not rest.startswith("<｜"):
            return [piece, *cut_into_pieces(rest, corpus)]
    return [text]


def write_scripted_checkpoint(folder, template, scripts, special=()):
    """A model that answers any prompt with scripts[0], a list of pieces. Each piece is a token that
    predicts the next. Returns for each script the `logit_bias` that selects it instead. With a presence
    penalty of 2 a piece may come again, and its successors then take turns."""
    write_checkpoint(folder, template)
    pieces = [piece for script in scripts for piece in script]
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([AddedToken(piece, special=piece in special, normalized=False) for piece in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": size}))

    weights = {name: np.full_like(value, "norm" in name) for name, value in make_weights().items()}
    embedding = weights["model.embed_tokens.weight"] = np.zeros((size, WIDTH), np.float32)
    head = weights["lm_head.weight"] = np.zeros((size, WIDTH), np.float32)
    embedding[:, 0] = 1  # feature 0 stands for every token that is in no script
    for number, script in enumerate(scripts):
        tokens = [*map(tokenizer.token_to_id, script), EOS]
        head[tokens[0], 0] = 25 if number else 30  # the norm makes these logits of 200 and 240
        for place, (piece, token, following) in enumerate(zip(script, tokens, tokens[1:], strict=False)):
            feature = 1 + pieces.index(piece)
            embedding[token] = np.eye(WIDTH)[feature]
            head[following, feature] = 30 - script[:place].count(piece) / 100
    save_file(weights, folder / "model.safetensors")
    return [{str(tokenizer.token_to_id(script[0])): 100} for script in scripts]

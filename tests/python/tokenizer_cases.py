"""Small tokenizers with the pipelines of real model families, and texts that exercise them."""

import base64
import functools
import json
import random
import unicodedata

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"


def gpt4_pattern(digits):
    return rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def cased_words(exclusion=""):
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{exclusion}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{exclusion}]"
    return f"{LEAD}{upper}*{lower}+{CONTRACTIONS}?|{LEAD}{upper}+{lower}*{CONTRACTIONS}?"


KIMI_PATTERN = "|".join(
    [r"[\p{Han}]+", cased_words(r"&&[^\p{Han}]"), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES]
)


def byte_level(*steps, **options):
    """A pre-tokenizer of these steps and then ByteLevel. A string is a pattern whose matches are isolated."""
    steps = [pre.Split(Regex(step), "isolated") if isinstance(step, str) else step for step in steps]
    return pre.Sequence([*steps, pre.ByteLevel(**{"add_prefix_space": False, "use_regex": False} | options)])


FAMILIES = {
    "gpt2": byte_level(use_regex=True),
    "smollm2": byte_level(pre.Digits(individual_digits=True), use_regex=True),
    "llama3": byte_level(gpt4_pattern(r"\p{N}{1,3}")),  # GLM's too
    "qwen": byte_level(gpt4_pattern(r"\p{N}")),
    "deepseek_v2": byte_level(
        "[\r\n]",
        r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΑ-Ρα-ϵϷ-ҁＡ-Ｚａ-ｚ𐐀-𐑏]+",  # a sample of its ranges of cased letters
        "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        pre.Digits(individual_digits=True),
    ),
    "deepseek_v3": byte_level(
        r"\p{N}{1,3}",
        CJK,
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
    ),
    "youtu": byte_level(
        f"[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|{CJK}",
        rf"{cased_words()}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    ),
    "kimi": byte_level(KIMI_PATTERN),
}

FRAGMENTS = [
    *("the", "The", "THE", "a", "A", "in", "camelCase", "x_1", "'s", "'T", "'ll", "'ſ", "'"),
    *("1", "23", "4567", "٣", "½", "Ⅷ"),
    *(" ", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\r", "\v", "\x85", "\xa0", "\u2003", "\u2028"),
    *("\u3000", "\0", "\x1c", "\xad", "\u180e", "\u200d", "\ufeff"),
    *(".", ",", "!?", "-", "/", "$", "^", "<", ">", "{}", "。", "、", "“"),
    *("々", "中", "文字", "𠀀", "かな", "カー", "한", "\u1112\u1161", "\u11ab", "\u11a7"),
    *("é", "e\u0301", "\u0323", "\u0307", "\u0338", "\u212b", "ﬁ", "क\u093c", "\u0958"),
    *("ǅ", "ʰ", "Ж", "ж", "Ⓐ", "😀", "👍🏽"),
]


def random_texts(seed, count, extra=(), exotic=0.1):
    """A share `exotic` of the fragments is any character of Unicode 3.2, which all libraries treat alike."""
    rng = random.Random(seed)

    def fragment():
        if rng.random() >= exotic:
            return rng.choice(extra if extra and rng.random() < 0.25 else FRAGMENTS)
        while True:
            character = chr(rng.randrange(rng.choice([0x800, 0x3400, 0x30000])))
            category = unicodedata.ucd_3_2_0.category(character)
            if category not in ("Cn", "Cs") and category == unicodedata.category(character):
                return character

    return ["".join(fragment() for _ in range(rng.randrange(30))) for _ in range(count)]


@functools.cache
def trained_json():
    """Trained with no splitting, so that a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = byte_level()
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=pre.ByteLevel.alphabet(), max_token_length=12, show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(0, 4000, exotic=0.02) + ["a" * 64, " " * 64] * 20, trainer)
    return tokenizer.to_str()


def make_tokenizer(family="llama3"):
    tokenizer = Tokenizer.from_str(trained_json())
    tokenizer.pre_tokenizer = FAMILIES[family]
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if family == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    if family == "llama3":
        tokenizer.model.ignore_merges = True
        template = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def token_bytes(spelling):
    return bytes(byte_of_character()[character] for character in spelling)


@functools.cache
def byte_of_character():
    alphabet = sorted(pre.ByteLevel.alphabet())
    printable = [ord(character) for character in alphabet if ord(character) < 256]
    return dict(zip(alphabet, printable + sorted(set(range(256)) - set(printable)), strict=True))


def write_tiktoken(folder, vocabulary):
    """Writes a byte-level vocabulary as Kimi's two files. Returns tiktoken's ranks and special tokens."""
    ranks = {token_bytes(spelling): rank for spelling, rank in vocabulary.items()}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    first = len(ranks)
    named = {first: "[BOS]", first + 1: "[EOS]", first + 2: "<|im_end|>", first + 11: "<|tool_call_begin|>"}
    config = {
        "added_tokens_decoder": {
            token: {"content": text, "special": "tool" not in text} for token, text in named.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ranks, {named.get(i, f"<|reserved_token_{i}|>"): i for i in range(first, first + 256)}

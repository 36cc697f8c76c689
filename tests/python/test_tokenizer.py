"""The tokenizer against `tokenizers`, `tiktoken` and `transformers`."""

import itertools
import json
import random
import subprocess
from pathlib import Path

import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from tokenizer_cases import (
    FAMILIES,
    KIMI_PATTERN,
    byte_level,
    make_tokenizer,
    random_texts,
    token_bytes,
    trained_json,
    write_tiktoken,
)
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors
from tokenizers import pre_tokenizers as pre


class Driver:
    """Runs tests/drivers/tokenizer_driver.c on a folder."""

    def __init__(self, program, folder):
        self.program, self.folder = program, folder

    def save(self, tokenizer):
        text = json.dumps(tokenizer) if isinstance(tokenizer, dict) else tokenizer.to_str()
        (self.folder / "tokenizer.json").write_text(text, encoding="utf-8")

    def run(self, requests=()):
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        return subprocess.run(
            [self.program, self.folder], input=lines.encode(), capture_output=True, timeout=60
        )

    def replies(self, requests=()):
        result = self.run(requests)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def ask(self, requests):
        return self.replies(requests)[1:]

    def encode(self, texts, **options):
        return [reply["tokens"] for reply in self.ask({"text": text, **options} for text in texts)]

    def refusal(self):
        result = self.run()
        assert result.returncode == 1
        return result.stderr.decode()

    def check(self, tokenizer, texts, add_special=True):
        for text, tokens in zip(texts, self.encode(texts, add_special=add_special), strict=True):
            assert tokens == tokenizer.encode(text, add_special_tokens=add_special).ids, ascii(text)

    def compare(self, tokenizer, texts):
        self.save(tokenizer)
        self.check(Tokenizer.from_file(str(self.folder / "tokenizer.json")), texts)


@pytest.fixture
def driver(build_dir, tmp_path):
    folder = tmp_path / "un modèle"
    folder.mkdir()
    return Driver(build_dir / "tests" / "tokenizer_driver", folder)


def as_json(tokenizer):
    return json.loads(tokenizer.to_str())


@pytest.mark.parametrize("family", FAMILIES)
def test_family(driver, family):
    tokenizer = make_tokenizer(family)
    driver.compare(tokenizer, random_texts(1, 1000, extra=["<s>", "</s>", "<s"]))
    driver.check(tokenizer, ["", "<s>", "the"], add_special=False)


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi"])
def test_characters_newer_than_unicode_14(driver, family):
    """Each probe merges with any byte that follows it, so the ids show where the text was cut."""
    alphabet = pre.ByteLevel.alphabet()
    merges = [(probe, byte) for probe in "a!1" for byte in alphabet]
    vocabulary = {spelling: i for i, spelling in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = FAMILIES[family]
    codes = [
        0x897,
        0x1C89,
        0x1C8A,
        0x2FFC,
        0x10D40,
        0x10D4E,
        0x11F43,
        0x13460,
        0x1FA77,
        0x1FAE9,
        0x2EBF0,
        0x323AF,
    ]
    driver.compare(tokenizer, [f"a{c}\n!{c}\n1{c}" for c in map(chr, codes)])


def test_published_tokenizer(driver):
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    (driver.folder / "tokenizer.json").symlink_to(path)
    texts = random_texts(2, 1000, extra=["<|im_start|>", "\x04", "a\x06b"])  # it has no token for those bytes
    driver.check(Tokenizer.from_file(path), [*texts, Path(__file__).read_text(encoding="utf-8")])


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behavior(driver, behavior, invert):
    tokenizer = make_tokenizer()
    for pattern in [".", Regex(r"[\s\d]"), Regex(r"\d*|(?=e)")]:
        tokenizer.pre_tokenizer = byte_level(pre.Split(pattern, behavior, invert))
        driver.compare(tokenizer, random_texts(3, 100))


STEPS = {
    "digit runs": byte_level(pre.Digits(individual_digits=False)),
    "punctuation": byte_level(pre.Punctuation("contiguous")),
    "prefix space": byte_level(add_prefix_space=True),
    "prefix space in each piece": byte_level(pre.Digits(), add_prefix_space=True, use_regex=True),
    "line anchors": byte_level(r"^.|.$"),
    "escapes": byte_level(r"[^\S\r\n]+|\v|[\u4e00-\u9fff]|\p{Hiragana}+|\P{L}{2}|[]a]"),
    "possessive": byte_level(r"'(?i:[sdmt]|ll)|[^\r\n\p{L}\p{N}]?+\p{L}++|\s*[\r\n]"),
}


@pytest.mark.parametrize("name", STEPS)
def test_pre_tokenizer(driver, name):
    tokenizer = make_tokenizer()
    tokenizer.pre_tokenizer = STEPS[name]
    driver.compare(tokenizer, random_texts(4, 300, extra=["<s>"]))


@pytest.mark.parametrize("forms", ["NFC", "NFD", "NFKC", "NFKD", "NFKD NFC", "NFC NFD", ""])
def test_normalizer(driver, forms):
    tokenizer = make_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([getattr(normalizers, form)() for form in forms.split()])
    driver.compare(tokenizer, random_texts(5, 400, exotic=0.3))


@pytest.mark.parametrize("seed", range(8))
def test_added_token_flags(driver, seed):
    rng = random.Random(seed)
    tokenizer = make_tokenizer("qwen")
    contents = ["<a>", "<a>b", "a>", "the", "e\u0301!", "\n\n", "<｜User｜>", "中"]
    for content in contents:
        flags = {flag: rng.random() < 0.4 for flag in ["single_word", "normalized", "special"]}
        strips = {flag: rng.random() < 0.4 and not content.isspace() for flag in ["lstrip", "rstrip"]}
        tokenizer.add_tokens([AddedToken(content, **flags, **strips)])
    driver.compare(tokenizer, random_texts(seed, 400, extra=[*contents, "é!", " "]))


@pytest.mark.parametrize("options", [{}, {"unk_token": "?"}, {"unk_token": "?", "fuse_unk": True}])
def test_bytes_without_a_token(driver, options):
    tokenizer = Tokenizer(models.BPE({"?": 0, "a": 1, "b": 2, "ab": 3}, [("a", "b")], **options))
    tokenizer.pre_tokenizer = byte_level()
    driver.compare(tokenizer, ["axb", "xxabéb", "x"])


def test_template_with_a_suffix(driver):
    tokenizer = make_tokenizer()
    special = [(text, tokenizer.token_to_id(text)) for text in ["<s>", "</s>"]]
    tokenizer.post_processor = processors.TemplateProcessing("<s> <s> $A </s>", special_tokens=special)
    driver.compare(tokenizer, ["", "the"])


def with_old_merges(data):
    data["model"]["merges"] = [" ".join(pair) for pair in data["model"]["merges"]]
    return json.dumps(data)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    return value


@pytest.mark.parametrize(
    "spell",
    [
        with_old_merges,
        lambda data: json.dumps(data, sort_keys=True),  # merges before the vocabulary, the type last
        lambda data: "\ufeff" + json.dumps(data, indent="\t", ensure_ascii=False).replace("\n", "\r\n"),
        lambda data: json.dumps(without_nulls(data)),
    ],
)
def test_spellings_of_one_file(driver, spell):
    tokenizer = make_tokenizer()
    (driver.folder / "tokenizer.json").write_bytes(spell(as_json(tokenizer)).encode())
    driver.check(tokenizer, random_texts(6, 50))


@pytest.mark.parametrize("family", FAMILIES)
def test_long_runs(driver, family):
    """A quadratic step would take minutes here. The peer has some, so it gets shorter runs."""
    tokenizer = make_tokenizer(family)
    units = ["a", "A", " ", ".", "中", "1", "\n", "\u0301\u0323"]
    driver.compare(tokenizer, [unit * 1000 + "x" for unit in units])
    vocabulary = tokenizer.get_vocab()
    lengths = {token: len(spelling) for spelling, token in vocabulary.items()}
    texts = ["0" + unit * 131072 + "0" for unit in units]
    for text, tokens in zip(texts, driver.encode(texts), strict=True):
        assert sum(map(lengths.get, tokens)) == len(text.encode())


def test_pattern_that_outgrows_the_jit_stack(driver):
    tokenizer = make_tokenizer()
    tokenizer.pre_tokenizer = byte_level(r"(?:(?!b)\p{L}\p{M}*)+")
    driver.compare(tokenizer, ["a" * 50000 + "b"])


@pytest.mark.parametrize("skip", [False, True])
def test_decoding_whole_and_streamed(driver, skip):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    driver.save(tokenizer)
    rng = random.Random(7)
    size = tokenizer.get_vocab_size()
    ranges = [(0, 256), (0, 256), (0, size), (size - 3, size + 2)]
    lists = [[rng.randrange(*rng.choice(ranges)) for _ in range(rng.randrange(20))] for _ in range(1000)]
    lists += [tokenizer.encode(text).ids for text in random_texts(7, 200)]
    replies = driver.ask({"tokens": tokens, "skip_special": skip} for tokens in lists)
    for tokens, reply in zip(lists, replies, strict=True):
        assert reply["text"] == "".join(reply["stream"]) == tokenizer.decode(tokens, skip_special_tokens=skip)


def test_a_character_is_streamed_with_its_last_byte(driver):
    tokenizer = make_tokenizer()
    driver.save(tokenizer)
    by_bytes = {token_bytes(spelling): token for spelling, token in tokenizer.get_vocab().items()}
    tokens = [by_bytes[bytes([byte])] for byte in "😀".encode() + b"\xe4a\xff\xe4\xb8"]
    [reply] = driver.ask([{"tokens": [*tokens, -1]}])
    assert reply["stream"] == ["", "", "", "😀", "", "\ufffda", "\ufffd", "", "", "", "\ufffd"]


@pytest.mark.parametrize("normalized", [False, True])
def test_special_text_stays_plain_where_asked(driver, normalized):
    tokenizer = make_tokenizer("qwen")
    tokenizer.add_tokens([AddedToken("<t>", special=True, normalized=normalized), "<think>"])
    driver.save(tokenizer)
    turn = tokenizer.token_to_id("<t>")
    tokenizer.encode_special_tokens = True
    messages = random_texts(8, 600, extra=["<t>", "</s>", "<think>", "e\u0301"])
    messages = [text for text in messages if "\u0338" not in text]  # it would compose with the turn's ">"
    requests, expected = [], []
    for group in zip(messages[::2], messages[1::2], strict=False):
        text, plain, tokens = b"", [], []
        for message in group:
            plain += [len(text), len(text + message.encode())]
            text += message.encode() + b"<t>"
            tokens += [*tokenizer.encode(message).ids, turn]
        requests.append({"text": text.decode(), "plain": plain})
        expected.append(tokens)
    assert [reply["tokens"] for reply in driver.ask(requests)] == expected


def test_a_token_cannot_be_forged_in_parts(driver):
    tokenizer = make_tokenizer("deepseek_v3")
    unaware = make_tokenizer("deepseek_v3")
    unaware.encode_special_tokens = True
    tokenizer.add_tokens(["<｜User｜>"])  # not special, as in DeepSeek's files
    driver.save(tokenizer)
    for text, plain in [("</s>", [0, 1]), ("</s>", [3, 4]), ("</s>", [1, 2]), ("<｜User｜>", [0, 12])]:
        assert driver.encode([text], plain=plain) == [unaware.encode(text).ids]
    assert driver.encode(["</s>"], plain=[2, 2]) == [[tokenizer.token_to_id("</s>")]]


@pytest.mark.parametrize("family", ["llama3", "deepseek_v2"])
def test_count_before_the_mark(driver, family):
    tokenizer = make_tokenizer(family)
    driver.save(tokenizer)
    for text in random_texts(9, 20, extra=["</s>"]):
        encoding = tokenizer.encode(text)
        lengths = [
            0 if extra else len(token)
            for token, extra in zip(encoding.tokens, encoding.special_tokens_mask, strict=True)
        ]
        ends = list(itertools.accumulate(lengths))
        marks = range(len(text.encode()) + 1)
        replies = driver.ask({"text": text, "mark": mark, "add_special": True} for mark in marks)
        assert [reply["before_mark"] for reply in replies] == [
            sum(end <= mark for end in ends) for mark in marks
        ]


def test_the_mark_follows_normalisation(driver):
    tokenizer = make_tokenizer("qwen")
    driver.save(tokenizer)
    head = "e\u0301 \u1112\u1161 \u0958 e\u0301e\u0301\n"
    [reply] = driver.ask([{"text": head + "the the e\u0301", "mark": len(head.encode())}])
    assert reply["before_mark"] == len(tokenizer.encode(head).ids)


CONFIGS = {
    "current": {
        "tokenizer_config.json": {
            "add_bos_token": True,
            "add_eos_token": True,
            "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
            "eos_token": "<end>",
            "pad_token": None,
            "additional_special_tokens": ["<extra>"],
            "added_tokens_decoder": {"4002": {"content": "<end>", "special": True, "lstrip": True}},
        },
        "special_tokens_map.json": {"eos_token": "</s>"},
    },
    "legacy": {
        "tokenizer_config.json": {"eos_token": "<s>", "unk_token": "the"},
        "special_tokens_map.json": {"eos_token": {"content": "</s>"}, "pad_token": "<extra>"},
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_config_as_transformers_reads_it(driver, name):
    from transformers import PreTrainedTokenizerFast

    driver.save(make_tokenizer("gpt2"))
    for file, content in CONFIGS[name].items():
        (driver.folder / file).write_text(json.dumps(content))
    reference = PreTrainedTokenizerFast.from_pretrained(driver.folder)
    [description] = driver.replies()
    assert description["named"] == reference.special_tokens_map
    assert (description["eos"], description["size"]) == (reference.eos_token_id, len(reference))
    texts = random_texts(10, 100, extra=["<s>", " <end>", "<extra>"])
    assert driver.encode(texts, add_special=True) == [reference.encode(text) for text in texts]


@pytest.mark.parametrize(
    ("name", "flag", "count"),
    [("LlamaTokenizerFast", True, 1), ("LlamaTokenizer", None, 1), ("LlamaTokenizerFast", False, 0)],
)
def test_deepseeks_config_decides_about_the_bos(driver, name, flag, count):
    """As in transformers 4 and SGLang, whether or not tokenizer.json adds one too."""
    tokenizer = make_tokenizer("gpt2")
    tokenizer.add_special_tokens(["<s>"])
    bos, plain = tokenizer.token_to_id("<s>"), tokenizer.encode("the", add_special_tokens=False).ids
    config = {"tokenizer_class": name, "add_bos_token": flag, "bos_token": {"content": "<s>"}}
    (driver.folder / "tokenizer_config.json").write_text(json.dumps(config))
    for step in (
        processors.ByteLevel(),
        processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)]),
    ):
        tokenizer.post_processor = step
        driver.save(tokenizer)
        assert driver.encode(["the"], add_special=True) == [[bos] * count + plain]


@pytest.fixture
def kimi(driver):
    ranks, special = write_tiktoken(driver.folder, json.loads(trained_json())["model"]["vocab"])
    return tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)


def test_tiktoken(driver, kimi):
    texts = random_texts(11, 1500, extra=["[BOS]", "<|tool_call_begin|>", "<|reserved_token_4255|>"])
    texts += [unit * 3000 for unit in "aA .中"]
    expected = [kimi.encode(text, allowed_special="all") for text in texts]
    assert driver.encode(texts, add_special=True) == expected
    assert [reply["text"] for reply in driver.ask({"tokens": tokens} for tokens in expected)] == texts
    assert driver.encode(texts, plain=[0, 1 << 20]) == [kimi.encode_ordinary(text) for text in texts]
    [description] = driver.replies()
    assert (description["size"], description["eos"]) == (kimi.n_vocab, kimi.encode_single_token("[EOS]"))


def test_tiktoken_saved_on_windows(driver, kimi):
    path = driver.folder / "tiktoken.model"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    texts = random_texts(12, 50)
    assert driver.encode(texts) == [kimi.encode(text) for text in texts]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:9], "YQ==\n", *lines[9:]], "line 10 is not a token"),
        (lambda lines: [*lines, "enp6 7\n"], "two tokens have the id 7"),
        (lambda lines: [line for line in lines if not line.startswith("YQ== ")], "byte 0x61 has no token"),
        (lambda lines: [line for line in lines if int(line.split()[1]) < 3000], "truncated"),
        (lambda lines: [], "the vocabulary is empty"),
    ],
)
def test_faulty_tiktoken(driver, kimi, change, message):
    path = driver.folder / "tiktoken.model"
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))
    refusal = driver.refusal()
    assert "tiktoken.model" in refusal and message in refusal


def split_step(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.type", "Unigram", "the Unigram model is not supported"),
        ("model.dropout", 0.1, "dropout is not supported"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix is not supported"),
        ("model.merges", [["a", "nothing"]], "the merge into 'anothing' needs a token"),
        ("model.merges", ["ab"], "a merge must be two tokens"),
        ("model.merges", [["a", "b", "c"]], "a merge must be two tokens"),
        ("model.vocab", {"a": 0, "b": 0}, "two tokens have the id 0"),
        ("model.vocab", {"a": -1}, "expected a whole number"),
        ("model.vocab", {"a": 2**31 - 1}, "above the limit"),
        ("normalizer", {"type": "Lowercase"}, "normalizer: Lowercase is not supported"),
        ("pre_tokenizer", {"type": "Metaspace"}, "pre_tokenizer: Metaspace is not supported"),
        ("pre_tokenizer", None, "without ByteLevel"),
        (
            "pre_tokenizer",
            {"type": "Sequence", "pretokenizers": [{"type": "ByteLevel"}, {"type": "Digits"}]},
            "Digits after ByteLevel",
        ),
        ("pre_tokenizer", split_step(r"a|\w+"), r"from '\w+' on"),
        ("pre_tokenizer", split_step(r"[a[b]]"), "from '[b]]' on"),
        ("pre_tokenizer", split_step(r"\d{1,3}+"), "from '{1,3}+' on"),
        ("pre_tokenizer", split_step(r"(?m:.)"), "from '(?m:.)' on"),
        ("pre_tokenizer", split_step("(a"), "missing closing parenthesis"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing is not supported"),
        ("decoder", {"type": "WordPiece"}, "decoder: WordPiece is not supported"),
        ("added_tokens", [{"content": 7}], "'content' must be a string"),
    ],
)
def test_refusal_names_the_cause(driver, key, value, message):
    data = as_json(make_tokenizer())
    (data["model"] if key.startswith("model.") else data)[key.removeprefix("model.")] = value
    driver.save(data)
    refusal = driver.refusal()
    assert "tokenizer.json" in refusal and message in refusal


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("README.md", "", "has no tokenizer.json or tiktoken.model"),
        ("tokenizer.model", "", "add the model's tokenizer.json"),
        ("tokenizer.json", "", "ends too early"),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0, "b', "ends too early"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_unusable_folder(driver, file, content, message):
    (driver.folder / file).write_text(content)
    assert message in driver.refusal()

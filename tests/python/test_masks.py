"""The masks of constrained decoding, without a model. `jsonschema` judges what they allow."""

import base64
import itertools
import json
import subprocess
from random import Random

import pytest
from schema_cases import (
    INTEGER,
    KEYWORD_CASES,
    PATTERNS,
    TEXT,
    WEARING,
    Everything,
    random_bounds,
    random_combination,
    record,
    validator,
)


@pytest.fixture(scope="module")
def follow(build_dir, toy_checkpoint):
    def run(schema, texts, folder=toy_checkpoint, **more):
        lines = "".join(json.dumps({"schema": schema, "text": text, **more}) + "\n" for text in texts)
        command = [build_dir / "tests" / "constraint_driver", folder]
        output = subprocess.run(command, input=lines, text=True, capture_output=True, check=True).stdout
        return [json.loads(line) for line in output.splitlines()]

    return run


def check_agreement(follow, schema, texts, ensure_valid=True):
    """The masks allow exactly those of the texts that are valid."""

    def is_valid(text):
        try:
            return validator(schema).is_valid(json.loads(text))
        except ValueError:
            return False

    results = follow(schema, texts)
    assert not any(result["error"] for result in results)
    allowed = [text for text, result in zip(texts, results, strict=True) if result["allowed"]]
    assert allowed == [*filter(is_valid, texts)], schema
    assert allowed or not ensure_valid


def test_json_syntax(follow):
    value = {"a": [1, -0.5, 1e-07, True, None, {}, []], "é": 'x"\\\n\x01 🦊<'}
    texts = [
        json.dumps(value, **style) for style in ({}, {"indent": 4}, {"indent": "\t"}, {"ensure_ascii": False})
    ]
    texts += [texts[0][:-1], "{,}", "[1,]", "01", "1.", "-", '"\n"', r'"\x"', r'"\/"', "tru", "", "1 2"]
    check_agreement(follow, {}, texts)
    never = ["[" + " " * 50 + "]", "1\n", r'"\ud800"', r'"\u0000"', '"<|turn|>"']
    assert not any(result["allowed"] for result in follow({}, never))


def test_ranges_are_exact(follow):
    random = Random(0)
    for kind in ["integer", "number"] * 15:
        bounds = random_bounds(random, kind)
        near = [0, 7, *(round(b) + d for b in bounds.values() for d in (-10, -1, 0, 1, 10))]
        if kind == "number":
            near += [round(b + d, 9) for b in bounds.values() for d in (-0.3, -1e-3, 0, 1e-3, 0.3)]
        texts = [str(n) for n in near if "e" not in str(n) and str(n) != "-0.0"]
        check_agreement(follow, {"type": kind} | bounds, texts, ensure_valid=False)


def test_patterns_and_lengths_are_exact(follow):
    random = Random(0)
    words = ["AB-123", "AB-123456", "cat", "éé", "", '5"\\\nz', "a.b_c.d", "a..b"]
    words += ["".join(random.choices("abcxy.", k=random.randint(1, 5))) for _ in range(150)] + ["zabbc"]
    texts = [json.dumps(word, ensure_ascii=False) for word in words]
    for pattern in [*PATTERNS, r"(^a|b){2,3}c*|(x+y){1,2}\.?"]:
        ascii_only = [
            text for text in texts if text.isascii() or r"\w" not in pattern
        ]  # Python's \w is wider
        for lengths in ({}, {"minLength": 3, "maxLength": 6}):
            check_agreement(follow, TEXT | {"pattern": pattern} | lengths, ascii_only)
    texts = [
        json.dumps(c * n, ensure_ascii=a)
        for c in ("🦊", " the", "\n")
        for n in range(9)
        for a in (True, False)
    ]
    check_agreement(follow, TEXT | {"minLength": 2, "maxLength": 8}, texts)


def test_masks_derived_from_alike_states_are_exact(follow, tmp_path):
    """Only costly masks are kept and derived from, so this needs more tokens than the toy has."""
    words = ["".join(letters) for size in (2, 3, 4) for letters in itertools.product('ab é@."', repeat=size)]
    words += [unit * n + end for unit in ("a", "é", " a") for n in range(5, 40) for end in ("", '"', "@")]
    pieces = [*(bytes([b]) for b in range(256)), *(word.encode() for word in words)]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    text = "ab é.b" * 20
    for more in [
        {"pattern": "^[^@]{1,120}$"},
        {"pattern": "^[^@]{110,130}$"},
        {"pattern": r"^\S.*\S$", "minLength": 50, "maxLength": 121},
        {"pattern": r"^[^ ]+( [^ ]+){0,20}$"},
        {"pattern": "^([^@]{1,120}|[^.]{2,60}@)$"},
        {"pattern": "[a-z]{1,20}", "maxLength": 125},
        {"pattern": ".{1,100}"},
    ]:
        schema = {"items": TEXT | more, "maxItems": 2}
        (result,) = follow(schema, [json.dumps([text] * 2, ensure_ascii=False)], tmp_path, verify=True)
        assert (result["allowed"], result["error"]) == (True, ""), more


def test_objects_and_arrays(follow):
    schema = record(["b"], a=INTEGER, b=INTEGER, bc=INTEGER) | {"additionalProperties": TEXT}
    values = [
        {},
        {"b": 1},
        {"a": 1},
        {"a": 1, "b": 2, "bc": 3},
        {"b": 1, "bc": ""},
        {"b": 1, "bcd": "", "": ""},
    ]
    check_agreement(
        follow, schema, [*map(json.dumps, values), '{"b": 1, "a": ""}', r'{"b": 1, "\u0061": ""}']
    )
    schema = {"prefixItems": [TEXT, TEXT], "items": INTEGER}
    for least, most in [(0, 0), (0, 1), (1, 2), (2, 4), (3, 3)]:
        texts = [json.dumps(["a", "b", 1, 2, 3][:n]) for n in range(6)] + ["[1]", '["a", "b", "c"]']
        check_agreement(follow, schema | {"minItems": least, "maxItems": most}, texts)


def test_large_enums(follow):
    names = [f"city {n}" for n in range(0, 20000, 2)]
    check_agreement(
        follow, {"items": {"enum": names}}, [json.dumps([names[n], f"city {n}"]) for n in (1, 2, 20, 21)]
    )


def test_a_long_reply_outlives_the_states_that_it_made(follow):
    texts = [json.dumps([["fox " * 2500 + end], 1]) for end in ("", "!")]
    check_agreement(follow, {"prefixItems": [{"items": {"maxLength": 10000}}, INTEGER]}, texts)


@pytest.mark.parametrize(("schema", "values"), KEYWORD_CASES)
def test_keywords_allow_exactly_what_is_valid(follow, schema, values):
    check_agreement(follow, schema, [json.dumps(value, ensure_ascii=False) for value in values])


def test_an_item_is_not_repeated_in_another_spelling(follow):
    texts = [
        r'["a", "\u0061"]',
        "[1, 1.0]",
        "[10, 1e1]",
        '[{"a": 1, "b": 2}, {"b":2,\n "a":1}]',
        "[1, true, [1]]",
    ]
    check_agreement(follow, {"uniqueItems": True}, texts)
    check_agreement(follow, {"minProperties": 2}, ['{"a": 1, "a": 2}', '{"a": 1, "ab": {"a": 2}}'])


def test_decimal_multiples_are_exact(follow):
    """jsonschema divides doubles, and so takes 19.99 for no multiple of 0.01."""
    texts = ["19.99", "0.07", "-3", "0.1", "19.995", "0.001", "1e-2"]
    assert [result["allowed"] for result in follow({"multipleOf": 0.01}, texts)] == [True] * 4 + [False] * 3


def random_replies(build_dir, folder, cases):
    """For each (schema, seed), what the driver writes by choosing allowed tokens at random."""
    lines = "".join(json.dumps({"schema": schema, "seed": seed}) + "\n" for schema, seed in cases)
    command = [build_dir / "tests" / "constraint_driver", folder]
    output = subprocess.run(command, input=lines.encode(), capture_output=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_random_replies_end_and_validate(build_dir, toy_checkpoint):
    cases = [(schema, seed) for schema, _ in KEYWORD_CASES for seed in range(8)]
    for (schema, _), reply in zip(cases, random_replies(build_dir, toy_checkpoint, cases), strict=True):
        assert reply["ended"], (schema, reply["error"], reply["text"])
        validator(schema).validate(json.loads(reply["text"]))


def test_random_combinations_are_refused_or_validate(build_dir, toy_checkpoint):
    random = Random(0)
    cases = [(random_combination(random), seed) for seed in range(600)]
    replies = random_replies(build_dir, toy_checkpoint, cases)
    for (schema, _), reply in zip(cases, replies, strict=True):
        assert reply["error"] in ("", "no value satisfies the schema"), schema
        assert not reply.get("ended") or validator(schema).is_valid(json.loads(reply["text"])), (
            schema,
            reply,
        )
    assert sum(reply.get("ended", False) for reply in replies) > 450


def test_pydantics_common_fields(build_dir, toy_checkpoint):
    schema = Everything.model_json_schema()
    for reply in random_replies(build_dir, toy_checkpoint, [(schema, seed) for seed in range(5)]):
        validator(schema).validate(json.loads(reply["text"]))


def test_many_alternatives_are_accepted(follow):
    countries = {"oneOf": [{"const": f"country {n}", "title": str(n)} for n in range(20000)]}
    check_agreement(follow, {"oneOf": countries["oneOf"][:249]}, ['"country 248"', '"country 249"'])
    assert [result["allowed"] for result in follow(countries, ['"country 19999"', '"country"'])] == [
        True,
        False,
    ]
    fields = {name: TEXT for name in ("id", "name", "city", "note", "zip")}
    for keyword in ("anyOf", "oneOf"):
        schema = {"items": {keyword: [record(**fields, kind={"const": n}) for n in range(100)]}}
        values = [[dict.fromkeys(fields, "a é\n") | {"kind": n}] * 20 for n in (99, 100)]
        check_agreement(follow, schema, [json.dumps(value, indent=4) for value in values])


def test_references_that_multiply_cost_no_more_than_their_text(follow):
    definitions = {"a": {"allOf": [{"$ref": "#/$defs/b"}] * 100}, "b": {"enum": [*range(1000)]}}
    schema = {"oneOf": [{"$ref": "#/$defs/a"}] * 240, "$defs": definitions}
    assert follow(schema, ["1"])[0]["error"] == "no value satisfies the schema"
    schema = {"anyOf": schema["oneOf"], "$defs": definitions}
    assert follow(schema, ["999"])[0]["allowed"]


REFUSED = [
    *(({key: {}}, f"'{key}'") for key in ("contains", "unevaluatedItems", "$dynamicRef")),
    *(
        (TEXT | {"pattern": pattern}, "'pattern'")
        for pattern in ("(?<=a)", r"(a)\1", "[a", "a)", "(a{999}){999}")
    ),
    ({"enum": ["a"], "pattern": "(?=a)"}, "look-ahead"),
    ({"enum": ["a"], "pattern": "b"}, "no value"),
    ({"not": {}}, "no value"),
    (record(a=TEXT) | {"minProperties": 2, "additionalProperties": False}, "no value"),
    ({"$ref": "other.json"}, "'$ref'"),
    ({"anyOf": [{"$ref": "#"}, TEXT]}, "refer to itself"),
    ({"type": "text"}, "'type'"),
    ({"minLength": -1}, "'minLength'"),
    (record(a=5), "an object or a boolean"),
    (record(again={"$ref": "#"}), "no value"),
    (INTEGER | {"minimum": 0.2, "maximum": 0.8}, "no value"),
    ({"allOf": [{"anyOf": [{"const": 1}] * 9}] * 9}, "too many"),
    ({"allOf": [{"anyOf": [TEXT] * 9}] * 9}, "too large"),
    ({"not": {"pattern": "a.{40}$"}, "type": "string"}, "too many"),
]


@pytest.mark.parametrize(("schema", "words"), REFUSED)
def test_refusals(follow, schema, words):
    assert words in follow(schema, ["1"])[0]["error"]


def test_readings_that_agree_share_their_work(follow):
    schema = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (1, 2)]}
    check_agreement(follow, schema, ["[" * 40 + "]" * 40, "[[[], [], []]]"])


def test_lasting_ambiguity_has_a_limit(follow):
    assert [follow(WEARING, ["[" + "1," * n])[0]["error"][:39] for n in (1, 100)] == [
        "",
        "the schema can be read in too many ways",
    ]

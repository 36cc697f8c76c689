"""Schemas for constrained decoding: some as programs write them, and random ones."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import string
import uuid
from typing import Annotated, Any, Literal

import pydantic
from jsonschema import Draft202012Validator


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
FORMATS = ["date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6", "hostname", "email", "uri"]
PATTERNS = [
    r"^[A-Z]{2}-\d{3,5}$",
    r"[a-m][b-z]+",
    r"^(cat|dog|é+)?$",
    r'^[^a-z]"\\\n.$',
    r"^\w+(\.\w+)*$",
    r"^x|[b-y]$",
]
TREE = {
    "$ref": "#/$defs/node",
    "$defs": {
        "node": record(["value"], value=INTEGER, children={"items": {"$ref": "#/$defs/node"}, "maxItems": 2})
    },
}
PETS = {
    "oneOf": [{"$ref": "#/definitions/cat"}, {"$ref": "#/definitions/dog"}, {"type": "null"}],
    "discriminator": {"propertyName": "kind"},
    "definitions": {
        "cat": record(kind={"const": "cat"}, lives={"type": "integer", "minimum": 1, "maximum": 9}),
        "dog": record(kind={"enum": ["dog", "wolf"]}, good={"type": "boolean", "default": True}),
    },
}
WRITTEN = [
    True,
    {"type": "object"},
    TREE,
    PETS,
    record(head=TEXT, tail={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record([], a=INTEGER, ab=INTEGER) | {"additionalProperties": {"type": "null"}},
    record([], a=INTEGER, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
    {"allOf": [record(n={"type": "number", "minimum": 3}), record(n={"type": "integer", "maximum": 5})]},
    record([], never=False, empty={"type": "string", "minLength": 2, "maxLength": 1}, fine=INTEGER),
    {"type": "array", "prefixItems": [INTEGER, TEXT], "items": False, "minItems": 1},
    {"type": ["string", "integer"], "enum": ["a", "long", 1, 50, None], "maxLength": 2, "maximum": 9},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "number", "exclusiveMinimum": 99.99999999999, "exclusiveMaximum": 100},
    *({"type": "string", "format": name} for name in FORMATS),
]


def random_bounds(random, kind):
    scale = random.choice([1, 10, 1000]) if kind == "integer" else random.choice([0.001, 0.1, 1, 12.5])
    low = random.randint(-30, 30) * scale
    bounds = {
        random.choice(["minimum", "exclusiveMinimum"]): low,
        random.choice(["maximum", "exclusiveMaximum"]): low + random.randint(2, 40) * scale,
    }
    return {key: value for key, value in bounds.items() if random.random() < 0.8}


def random_leaf(random):
    kind, least = random.choice(["integer", "number"]), random.randint(0, 5)
    return random.choice(
        [
            {"type": kind} | random_bounds(random, kind),
            {"type": random.sample(["null", "boolean", "integer", "number", "string"], 2)},
            {"type": "string", "description": "An annotation."},
            {"type": "string", "minLength": least, "maxLength": least + random.randint(0, 40)},
            {"type": "string", "pattern": random.choice(PATTERNS)},
            {"type": "string", "pattern": random.choice(PATTERNS), "maxLength": 7},
            {"type": "string", "format": random.choice(FORMATS)},
            {
                "enum": random.sample(
                    ["red", "redder", 'a"b', "你好", "", 1, 1.5, True, None, [1], {"a": {}}], 3
                )
            },
            {"const": random.choice([None, "x\n", 10, {"k": [False]}])},
        ]
    )


def random_schema(random, depth=3):
    kind = random.choice(["leaf", "object", "object", "array", "anyOf"]) if depth else "leaf"
    if kind == "leaf":
        return random_leaf(random)
    parts = [random_schema(random, depth - 1) for _ in range(random.randint(1, 3))]
    if kind == "anyOf":
        return {"anyOf": parts}
    if kind == "array":
        least = random.randint(0, 2)
        schema = {
            "type": "array",
            "items": parts[0],
            "minItems": least,
            "maxItems": least + random.randint(0, 2),
        }
        return schema | ({"prefixItems": parts[1:]} if parts[1:] else {})
    keys = random.sample([*string.ascii_lowercase[:4], "ab", "naïve", 'q"', "", "a b"], len(parts))
    schema = record([key for key in keys if random.random() < 0.6], **dict(zip(keys, parts, strict=True)))
    return schema | random.choice([{}, {"additionalProperties": False}, {"additionalProperties": INTEGER}])


def random_combination(random, depth=2):
    """Small schemas over few keys and values, so that those which are combined overlap."""

    def part():
        return random_combination(random, depth - 1)

    keys, low = random.sample("abc", random.randint(1, 2)), random.randint(0, 3)
    leaves = [
        {"type": random.choice(["integer", "number", "string", "object", "array", ["null", "boolean"]])},
        {"minimum": low, "multipleOf": random.choice([0.5, 2, 3])},
        {"exclusiveMaximum": low},
        {"enum": random.sample(["a", "ab", 1, 2.5, None, True, [1], {"a": 1}], 3)},
        {"pattern": random.choice(["^a", "b$", "^[ab]*$"]), "maxLength": low + 1},
        {"minLength": low},
        {"required": keys},
        {"minProperties": low - 1 if low else 0, "maxProperties": low + 1},
        {"maxItems": low},
    ]
    if not depth:
        return random.choice(leaves)
    makers = [
        lambda: {"not": part()},
        lambda: {random.choice(["oneOf", "oneOf", "anyOf", "allOf"]): [part(), part()]},
        lambda: {"if": part(), "then": part(), "else": part()},
        lambda: {"type": "object", "properties": {key: part() for key in keys}, "required": keys[:1]},
        lambda: {"patternProperties": {"^a": part(), "b": part()}, "additionalProperties": part()},
        lambda: {"dependentSchemas": {keys[0]: part()}, "dependentRequired": {"b": keys}},
        lambda: {"type": "array", "items": part(), "minItems": 1, "uniqueItems": low > 1},
    ]
    return random.choice(makers)() | (random.choice(leaves) if low == 0 else {})


A_OR_B = record([], a=TEXT, b=TEXT, c=TEXT)
OBJECTS = [
    {},
    {"a": ""},
    {"b": ""},
    {"c": ""},
    {"a": "", "b": ""},
    {"a": "", "c": ""},
    {"a": "", "b": "", "c": ""},
]
KEYS = [
    {},
    {"x-a": "s"},
    {"x-a": 1},
    {"y": 1},
    {"y": "s"},
    {"x-a": "s", "y": 1},
    {"x-n": "s"},
    {"x-n": "long"},
]
WORDS = ["", "a", "ab", "ba", "b", "abc", "a1", "1", ".", "-1.5", "é"]
LINKS = ["https://a.b/" + "c" * n for n in (0, 8, 9, 2071, 2072)] + ["mailto:a@b.c", "no link", 1]
# Schemas, each with values that are written as the grammar writes them, and of which some are valid.
KEYWORD_CASES = [
    (A_OR_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, OBJECTS),
    (A_OR_B | {"oneOf": [{"required": ["a", "b"]}, {"required": ["c"]}]}, OBJECTS),
    (A_OR_B | {"not": {"required": ["a", "b"]}}, OBJECTS),
    (A_OR_B | {"dependentRequired": {"a": ["c"]}}, OBJECTS),
    (A_OR_B | {"if": {"required": ["a"]}, "then": {"required": ["b"]}, "else": {"required": ["c"]}}, OBJECTS),
    (A_OR_B | {"minProperties": 2}, OBJECTS),
    (A_OR_B | {"maxProperties": 2, "minProperties": 1, "required": ["c"]}, OBJECTS),
    (A_OR_B | {"propertyNames": {"enum": ["a", "c"]}}, OBJECTS),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 2}, OBJECTS),
    ({"type": "object", "propertyNames": {"pattern": "^x-", "maxLength": 3}}, [*KEYS, {"x-ab": 1}]),
    ({"type": "object", "patternProperties": {"^x-": TEXT}, "additionalProperties": False}, KEYS),
    ({"patternProperties": {"^x-": TEXT, "n$": {"maxLength": 2}}, "additionalProperties": INTEGER}, KEYS),
    (record([], **{"x-n": {"maxLength": 2}}) | {"patternProperties": {"^x-": TEXT, "^y": INTEGER}}, KEYS),
    ({"oneOf": [INTEGER, {"type": "number", "maximum": 5}]}, [1, 1.5, 6, 6.5, "a"]),
    ({"oneOf": [record(a={"const": n}) for n in (1, 2)] + [{"type": "null"}]}, [{"a": 1}, {"a": 3}, None]),
    ({"oneOf": [record(a=TEXT), record(a=TEXT, b=TEXT)]}, OBJECTS[:2] + OBJECTS[4:5]),
    *(
        (INTEGER | {"multipleOf": step}, [*range(-15, 30), 3600, 7203, 10**11 + 1])
        for step in (1, 7, 3600, 1.5)
    ),
    (
        {"multipleOf": 0.25, "minimum": -1, "exclusiveMaximum": 2},
        [n / 8 for n in range(-12, 20) if n % 8] + [1, 2],
    ),
    ({"allOf": [{"multipleOf": 4}, {"multipleOf": 6}], "type": "integer"}, [*range(30)]),
    ({"type": "array", "items": TEXT, "uniqueItems": True}, [["a", "ab"], ["ab", "a", "ab"], ["", ""], []]),
    ({"items": {"enum": [1, 12, "a"]}, "uniqueItems": True, "minItems": 3}, [[12, 1, "a"], [1, 12, 1]]),
    (
        {"type": "array", "items": record(on={"type": "boolean"}), "uniqueItems": True, "minItems": 2},
        [[{"on": a}, {"on": b}] for a in (True, False) for b in (True, False)],
    ),
    (
        {
            "type": "array",
            "items": {"type": "array", "items": INTEGER, "uniqueItems": True},
            "uniqueItems": True,
        },
        [[[1, 2], [2, 1]], [[1], [1]], [[1, 1]], [[], []], [[1], [1, 2]]],
    ),
    (TEXT | {"allOf": [{"pattern": "^a"}, {"pattern": "b"}]}, WORDS),
    (TEXT | {"not": {"anyOf": [{"pattern": "^a"}, {"enum": ["b", ""]}]}}, WORDS),
    (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, WORDS),
    (TEXT | {"pattern": r"^(?=.*\d)(?=.*[a-z])[a-z0-9]{2,}$"}, WORDS),
    ({"enum": WORDS, "pattern": "^a", "minLength": 2}, WORDS),
    (TEXT | {"format": "uri", "minLength": 13, "maxLength": 2083}, LINKS[:-2]),
    (TEXT | {"format": "uri", "maxLength": 20}, LINKS[:-2]),
    (TEXT | {"format": "colour", "maxLength": 2}, WORDS),
    ({"$ref": "#/$defs/a%20b~1c", "$defs": {"a b/c": INTEGER}}, [1, "a"]),
]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Everything(pydantic.BaseModel):
    link: pydantic.HttpUrl
    any_link: pydantic.AnyUrl
    price: decimal.Decimal = pydantic.Field(max_digits=5, decimal_places=2)
    amount: decimal.Decimal
    tags: set[str]
    colours: frozenset[Colour]
    pair: tuple[int, str]
    by_colour: dict[Colour, int]
    by_code: dict[Annotated[str, pydantic.StringConstraints(pattern="^[A-Z]{2}$")], float]
    some: dict[str, Any] = pydantic.Field(min_length=2)
    step: int = pydantic.Field(multiple_of=5, gt=0)
    times: tuple[datetime.datetime, datetime.date, datetime.time, datetime.timedelta]
    ids: tuple[uuid.UUID, pydantic.UUID4]
    addresses: tuple[ipaddress.IPv4Address, ipaddress.IPv6Network, pydantic.IPvAnyAddress]
    others: tuple[pathlib.Path, bytes, pydantic.SecretStr, pydantic.PositiveFloat]
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def validator(schema):
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


# No one token of this is too much work, but they all make new states with a thousand readings.
WEARING = {"anyOf": [{"type": "array", "items": {"const": 1}, "minItems": 5000 + n} for n in range(1000)]}


LIST = {"type": "array", "items": PETS["definitions"]["cat"], "minItems": 3, "maxItems": 3}

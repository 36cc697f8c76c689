"""Schemas for constrained decoding: some as programs write them, and random ones."""

import string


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

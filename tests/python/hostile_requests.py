"""Requests that are small for their client and costly for the server."""

import json

COMPLETIONS = "/v1/completions"


def costly_schema():
    """7 KB, in which references multiply. No value fits an alternative, so no two of them overlap, and a
    search for an overlap compares every pair."""
    nothing = {"type": "string", "allOf": [{"$ref": "#/b"}] * 100}
    schema = {"oneOf": [{"$ref": "#/a"}] * 240, "a": nothing, "b": {"enum": [*range(10)] * 100}}
    return {"prompt": "a", "response_format": {"type": "json_schema", "schema": schema}}


MANY_CHOICES = [
    {"prompt": [5], "n": 4096, "cache_salt": "s" * 500_000, "max_tokens": 1000},
    {"prompt": [5] * 100_000, "n": 4096},
]


def huge_text():
    return "the lazy dog " * (30_000_000 // 13)


def padded(item, count):
    """A body with an ignored field of `count` items."""
    return b'{"prompt":"a","max_tokens":1,"padding":[' + (item + b",") * (count - 1) + item + b"]}"


def head(path, length, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()

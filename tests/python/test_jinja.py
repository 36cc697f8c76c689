"""The template language against jinja2."""

import math
import random
import struct
from pathlib import Path

import pytest
from chat_support import chat_driver, reference

VARIABLES = {
    "text": "héllo 世界😀",
    "numbers": [3, 1, 4, 1, 5, 9],
    "floats": [
        0.0,
        -0.0,
        1.0,
        0.1,
        1e15,
        1e16,
        1e-4,
        1e-5,
        123456789.125,
        1e22,
        5e-324,
        1.7976931348623157e308,
    ],
    "huge": 2**64 - 1,
    "awkward": [
        "it's",
        'say "a"',
        "'\"",
        "\\\0\b\f\n\r\t\x1b\x7f",
        "\x80\xa0\xadé\u200b\u2028世😀\U000e0001",
        "</a>",
    ],
    "person": {"name": "Zoë", "tags": ["a", "b"], "none": None, "height": 1.5, "ok": True},
    "people": [
        {"name": "b", "age": 30, "pet": {"kind": "cat"}},
        {"name": "c", "age": 20},
        {"name": "a", "age": 30},
    ],
    "wide": {f"k{i}": i for i in range(40)},
}
LINES = Path(__file__).with_name("jinja_cases.txt").read_text(encoding="utf-8").split("\n")
CASES = {
    f"line{number}": line.replace("⏎", "\n").replace("␍", "\r")
    for number, line in enumerate(LINES, 1)
    if line and not line.startswith("##")
}


@pytest.fixture(scope="module")
def ask(build_dir):
    with chat_driver(build_dir) as function:
        yield function


@pytest.mark.parametrize("name", [name for name, source in CASES.items() if not source.startswith("! ")])
def test_renders_as_jinja2(ask, name):
    assert ask(source=CASES[name], variables=VARIABLES) == {"text": reference(CASES[name], VARIABLES)}


@pytest.mark.parametrize("name", [name for name, source in CASES.items() if source.startswith("! ")])
def test_fails_as_jinja2(ask, name):
    source = CASES[name].removeprefix("! ")
    with pytest.raises(Exception, match="."):
        reference(source, VARIABLES)
    assert ask(source=source, variables=VARIABLES)["error"].startswith("line 1: ")


def test_floats_print_as_in_python(ask):
    generator = random.Random(0)
    floats = [struct.unpack("d", generator.randbytes(8))[0] for _ in range(300)]
    floats += [round(generator.uniform(-1e4, 1e4), generator.randrange(8)) for _ in range(300)]
    floats += [2.0**exponent for exponent in range(-100, 100)]
    floats = [value for value in floats if math.isfinite(value)]
    assert ask(source="{{ floats }}", variables={"floats": floats}) == {"text": repr(floats)}


def test_white_space_control_in_random_templates(ask):
    generator = random.Random(0)

    def tag():
        opener, inside, closer, signs = generator.choice(
            [("{%", " set x = 1 ", "%}", "-+"), ("{{", " 1 ", "}}", "-"), ("{#", " c ", "#}", "-+")]
        )
        return (
            opener
            + generator.choice(["", "", "-", "+"])
            + inside
            + generator.choice(["", "", *signs])
            + closer
        )

    for _ in range(300):
        source = "".join(
            generator.choice([tag(), tag(), "a", " ", "\t", "\n", "\n", "\r\n"]) for _ in range(12)
        )
        assert ask(source=source, variables={}) == {"text": reference(source, {})}, source

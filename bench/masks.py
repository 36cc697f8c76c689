"""The cost of constrained decoding, over schemas of several shapes. Use a real vocabulary.

Host time for each token of a given reply:

    python bench/masks.py build/tests/constraint_driver FOLDER_WITH_TOKENIZER

Speed of a server's sampled replies, against unconstrained ones:

    python bench/masks.py build/latens MODEL --batch-sizes 1 32 [--load-format dummy]
"""

import json
import statistics
import subprocess
from pathlib import Path

from harness import Json, Server, count, make_parser, save

SENTENCE = "The train from Zürich was late, so we walked along the river and talked about 1969. "
PERSON = {"name": "Ada Lovelace", "age": 36, "city": "London", "note": SENTENCE, "tags": ["maths", "poetry"]}
TEXT: Json = {"type": "string"}
FIELDS = {
    "name": TEXT,
    "age": {"type": "integer", "minimum": 0},
    "city": TEXT,
    "note": TEXT,
    "tags": {"items": TEXT},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
CASES: dict[str, tuple[Json, object]] = {
    "One record": (RECORD, PERSON),
    "20 records": ({"type": "array", "items": RECORD}, [PERSON] * 20),
    "json_object": ({"type": "object"}, {"people": [PERSON] * 20}),
    "Text with maxLength": (TEXT | {"maxLength": 2000}, SENTENCE * 20),
    "Enum of 2,000": (
        {"items": {"enum": [f"city_{i * 7919}" for i in range(2000)]}},
        [f"city_{i * 7919}" for i in range(40)],
    ),
    "Text with a pattern": (TEXT | {"pattern": r"^[^@]+$"}, SENTENCE * 20),
    "Pattern that counts": (TEXT | {"pattern": r"^[^@]{1,200}$"}, SENTENCE * 2),
    "Pattern with maxLength": (TEXT | {"pattern": r"^\S.*\S$", "maxLength": 2000}, (SENTENCE * 20).strip()),
    "Pattern that counts words": (TEXT | {"pattern": r"^\S+( \S+){0,99}$"}, (SENTENCE * 5).strip()),
    "Formats": (
        {"prefixItems": [TEXT | {"format": name} for name in ("email", "uri", "date-time")]},
        [
            "ada.lovelace@analytical-engine.example.org",
            "https://docs.example.org/notes/g?line=7",
            "1843-07-10T09:30:00Z",
        ],
    ),
}
# Random weights seldom close a string. With a limit they must, so replies move through the schema.
SHORT = TEXT | {"maxLength": 40}
SHORT_FIELDS = FIELDS | {
    "name": SHORT,
    "city": SHORT,
    "note": SHORT,
    "tags": {"type": "array", "items": SHORT, "maxItems": 2},
}
ITEMS: dict[str, Json] = {
    "Records": RECORD | {"properties": SHORT_FIELDS},
    "Free text": TEXT,
    "Enum of 2,000": CASES["Enum of 2,000"][0]["items"],
    **{name: CASES[name][0] for name in ("Pattern that counts", "Pattern with maxLength")},
    "Email addresses": TEXT | {"format": "email"},
}


def time_masks(driver: Path, folder: str) -> Json:
    results = {}
    print(f"{'Reply':26}{'Tokens':>8}{'Median µs':>11}{'Mean µs':>9}{'Most µs':>9}")
    for name, (schema, value) in CASES.items():
        line = json.dumps({"schema": schema, "text": json.dumps(value, ensure_ascii=False)}) + "\n"
        output = subprocess.run(
            [driver, folder], input=line * 5, text=True, stdout=subprocess.PIPE, check=True
        )
        runs = [json.loads(line) for line in output.stdout.splitlines()]
        if runs[0]["error"] or not runs[0]["allowed"]:
            raise SystemExit(f"{name}: {runs[0]['error'] or 'the reply was not allowed'}")
        # Each run starts with nothing cached. The best of them leaves out what other processes took.
        micros = results[name] = [
            min(times) * 1e6 for times in zip(*(run["seconds"] for run in runs), strict=True)
        ]
        print(
            f"{name:26}{len(micros):8}{statistics.median(micros):11.1f}{statistics.mean(micros):9.1f}{max(micros):9.0f}"
        )
    return {"microseconds": results}


def endless(item: Json) -> Json:
    """The fields of a request for a list that outlasts it."""
    schema = {"type": "array", "items": item, "minItems": 100_000}
    return {
        "ignore_eos": False,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }


def time_replies(server: Server, batch: int, tokens: int) -> Json:
    """Tokens a second, with the compiling of each request's schema and its empty cache of masks."""
    for fields in ({}, endless(TEXT)):  # to index the vocabulary and capture graphs
        server.time_streams(batch, 1, 8, **fields)
    speeds: Json = {}
    print(f"{f'Batch {batch}':26}{'Tokens/s':>10}{'Loss':>8}")
    for name, fields in {
        "Unconstrained": {},
        **{name: endless(item) for name, item in ITEMS.items()},
    }.items():
        speeds[name] = batch * tokens / server.time_streams(batch, 1, tokens, **fields)
        print(f"{name:26}{speeds[name]:10.1f}{1 - speeds[name] / speeds['Unconstrained']:8.1%}", flush=True)
    return speeds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--batch-sizes", type=count, nargs="+", metavar="N", help="measure a server at these")
    parser.add_argument("--output-len", type=count, default=200, help="tokens in each of its replies")
    options, flags = parser.parse_known_args()
    if not options.batch_sizes:
        save(options.output_json, time_masks(options.program, options.model))
        return
    with Server(options.program, options.model, flags) as server:
        speeds = {batch: time_replies(server, batch, options.output_len) for batch in options.batch_sizes}
    save(options.output_json, {"tokens_per_second": speeds})


if __name__ == "__main__":
    main()

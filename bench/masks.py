"""Host time of constrained decoding for each token, on replies of several shapes and a real vocabulary.

python bench/masks.py build/tests/constraint_driver FOLDER_WITH_TOKENIZER
"""

import json
import statistics
import subprocess
from pathlib import Path

from harness import Json, make_parser, save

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
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    results = {}
    print(f"{'Reply':22}{'Tokens':>8}{'Median µs':>11}{'Mean µs':>9}{'Most µs':>9}")
    for name, (schema, value) in CASES.items():
        line = json.dumps({"schema": schema, "text": json.dumps(value, ensure_ascii=False)}) + "\n"
        output = subprocess.run(
            [options.program, options.folder], input=line * 5, text=True, stdout=subprocess.PIPE, check=True
        )
        runs = [json.loads(line) for line in output.stdout.splitlines()]
        if runs[0]["error"] or not runs[0]["allowed"]:
            raise SystemExit(f"{name}: {runs[0]['error'] or 'the reply was not allowed'}")
        # Each run starts with nothing cached. The best of them leaves out what other processes took.
        micros = results[name] = [
            min(times) * 1e6 for times in zip(*(run["seconds"] for run in runs), strict=True)
        ]
        print(
            f"{name:22}{len(micros):8}{statistics.median(micros):11.1f}{statistics.mean(micros):9.1f}{max(micros):9.0f}"
        )
    save(options.output_json, {"microseconds": results})


if __name__ == "__main__":
    main()

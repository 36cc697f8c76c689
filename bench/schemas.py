"""How many real JSON schemas are accepted, and whether random replies to them validate.

    python bench/schemas.py build/tests/constraint_driver FOLDER_WITH_TOKENIZER jsonschemabench/data

The last folder is searched for *.json. jsonschema is the judge, in the draft that each schema names.
"""

import argparse
import collections
import json
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import jsonschema


def first_violation(schema: Any, text: str) -> str | None:
    judge = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    error = next(judge(schema).iter_errors(json.loads(text)), None)
    return f"{error.json_path}: {error.message}"[:200] if error else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("driver", "tokenizer", "schemas"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--replies", type=int, default=3, help="for each schema")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    paths = random.Random(args.seed).sample(sorted(args.schemas.rglob("*.json")), args.count)
    cases = [(path, json.loads(path.read_bytes()), seed) for path in paths for seed in range(args.replies)]
    lines = "".join(json.dumps({"schema": schema, "seed": seed}) + "\n" for _, schema, seed in cases)
    done = subprocess.run(
        [args.driver, args.tokenizer], input=lines.encode(), capture_output=True, check=True
    )
    results = [json.loads(line) for line in done.stdout.splitlines()]
    refusals: dict[Path, str] = {}
    replies: collections.Counter[str] = collections.Counter()
    for (path, schema, _), result in zip(cases, results, strict=True):
        if result["error"]:
            refusals[path] = result["error"]
        elif not result["ended"]:
            replies["unfinished"] += 1
        else:
            try:
                violation = first_violation(schema, result["text"])
                replies["invalid" if violation else "valid"] += 1
            except (re.error, TypeError, AttributeError) as error:
                violation = f"the judge cannot read the schema: {error}"
                replies["not judged"] += 1
            if violation:
                print(f"{path}: {violation}")
    for path, reason in refusals.items():
        print(f"{path}: {reason}")
    masks = [seconds for result in results for seconds in result.get("seconds", [])]
    builds = [result["compile_seconds"] for result in results if "compile_seconds" in result]
    print(f"{args.count - len(refusals)} of {args.count} schemas accepted; replies: {dict(replies)}")
    print(f"compiling: median {statistics.median(builds) * 1e3:.2f} ms, worst {max(builds) * 1e3:.0f} ms")
    print(f"a mask: mean {statistics.mean(masks) * 1e6:.0f} us, worst {max(masks) * 1e3:.1f} ms")
    return 1 if replies["invalid"] else 0


if __name__ == "__main__":
    sys.exit(main())

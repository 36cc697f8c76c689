"""Processor time of the tokenizer beside `tokenizers` on one thread, and on long runs of one character."""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

REPEATS = 9


def best_reply(driver: Path, folder: Path, text: str) -> dict[str, Any]:
    """The fastest of several encodings."""
    requests = (json.dumps({"text": text}) + "\n") * REPEATS
    output = subprocess.run([driver, folder], input=requests.encode(), stdout=subprocess.PIPE, check=True)
    replies: list[dict[str, Any]] = [json.loads(line) for line in output.stdout.splitlines()[1:]]
    return min(replies, key=lambda reply: reply["seconds"])


def load_seconds(driver: Path, folder: Path) -> float:
    output = subprocess.run([driver, folder], input=b"", stdout=subprocess.PIPE, check=True)
    return float(json.loads(output.stdout)["seconds"])


def peer_seconds(peer: Tokenizer, text: str, expected: list[int]) -> float:
    start = time.process_time()
    [encoding] = peer.encode_batch_fast([text], add_special_tokens=False)  # its call that skips offsets
    seconds = time.process_time() - start
    if encoding.ids != expected:
        raise SystemExit("the two tokenizers give different ids")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("text", type=Path, help="a UTF-8 file to encode")
    parser.add_argument("--build-dir", type=Path, default=Path("build"), help="a build with the tests")
    arguments = parser.parse_args()
    driver, folder = arguments.build_dir / "tests" / "tokenizer_driver", arguments.folder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    print(f"load: {1e3 * min(load_seconds(driver, folder) for _ in range(REPEATS)):.0f} ms")
    text = arguments.text.read_text(encoding="utf-8")
    megabytes = len(text.encode()) / 1e6
    ours = best_reply(driver, folder, text)
    peer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs = min(peer_seconds(peer, text, ours["tokens"]) for _ in range(REPEATS))
    print(f"encode: {megabytes / ours['seconds']:.1f} MB/s; tokenizers: {megabytes / theirs:.1f} MB/s")
    for character in "a .中":
        runs = [character * (size // len(character.encode())) for size in (100_000, 1_000_000)]
        short, long = (1e3 * best_reply(driver, folder, run)["seconds"] for run in runs)
        print(f"run of {character!r}: {short:.0f} ms for 0.1 MB, {long:.0f} ms for 1 MB")


if __name__ == "__main__":
    main()

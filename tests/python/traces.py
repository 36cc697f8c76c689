"""Reads what `--trace-dir` records. For each step, each rank writes these arrays:

admission   the batch slot that a request takes, if any does
sequences   each one's batch slot and number of tokens
samples     the tokens whose logits are wanted
ids, positions, input   each token's, where the input is the residual stream before this rank's first block
residual N  the stream after a block of layer N. If the step has dropped the other tokens, the samples' alone
experts N, selection N   the block's choices. The second has this rank's positions, and -1 for none
"""

from collections import defaultdict
from itertools import pairwise

import numpy as np

MIXER, FEED_FORWARD = 0, 1
ALL = -3  # in a selection: the step was short enough to attend to everything


def read_steps(path):
    """Each step as a list of (name, number, array)."""
    with path.open("rb") as file:
        step = []
        while line := file.readline():
            name, *numbers = line.decode().split()
            number, rows, columns = map(int, numbers)
            kind = np.float32 if name in ("input", "residual") else np.int32
            step.append(
                (name, number, np.frombuffer(file.read(4 * rows * columns), kind).reshape(rows, columns))
            )
            if name == "end":
                yield step
                step = []


def steps_of_engines(folder):
    """In the order of time: an engine's number, and one step of each of its ranks."""
    count = len(list(folder.glob("rank-0.*.trace")))
    files = [sorted(folder.glob(f"rank-*.engine-{engine}.trace")) for engine in range(count)]
    for steps in zip(*(zip(*map(read_steps, ranks), strict=True) for ranks in files), strict=True):
        yield from enumerate(steps)


def by_token(rows, samples, absent):
    """Moves the samples' rows to their tokens, if the step had dropped the others."""
    if rows[-1].view(np.int32)[0] != -1:
        return rows
    spread = np.full_like(rows, absent)
    spread[samples] = rows[: len(samples)]
    return spread


def tables_of(step):
    """The step's arrays, by ("output", layer, block), ("experts", layer) and ("selection", layer)."""
    named = {name: array for name, _, array in step}
    samples, tables, changes = named["samples"][:, 0], {}, defaultdict(list)
    streams = [
        (n, by_token(array, samples, np.nan)) for name, n, array in step if name in ("input", "residual")
    ]
    for (_, before), (layer, after) in pairwise(streams):
        changes[layer].append(after - before)
    for layer, blocks in changes.items():  # with several streams, a block that mixes them precedes each other
        outputs = {1: [], 2: blocks, 4: blocks[1::2], 6: blocks[3::2]}[len(blocks)]  # 6 with Engram
        tables |= {("output", layer, block): output for block, output in enumerate(outputs)}
    for name, layer, array in step:
        if name in ("experts", "selection"):
            tables[name, layer] = by_token(array, samples, -1) if name == "experts" else array
    return tables


def merge(ranks):
    """One step's tables over all ranks. Those of a stage agree, but for their shares of a selection."""
    merged, shares = {}, defaultdict(dict)
    for tables in ranks:
        for key, array in tables.items():
            if key[0] == "selection":
                shares[key][array.tobytes()] = array
            else:
                assert np.array_equal(merged.setdefault(key, array), array, equal_nan=True), (
                    f"ranks differ in {key}"
                )
    return merged | {key: np.concatenate([*arrays.values()], 1) for key, arrays in shares.items()}


class Trace:
    """A record is one computation of one token. A token is computed again after a miss or a preemption, and
    may then make other choices. A record's parent is that of the token before it, unless that was a cache
    hit."""

    def __init__(self, folder):
        self.ids, self.parents, self.places, self.steps = [], [], [], []
        self.sampled = set()  # the records whose logits were used
        self.by_position, runs = defaultdict(list), defaultdict(dict)
        for engine, parts in steps_of_engines(folder):
            named = {name: array for name, _, array in parts[0]}
            for name, _, array in parts[0]:
                if name == "admission":
                    runs[engine, array.item()] = {}
            if "samples" not in named:
                continue
            self.sampled.update((len(self.ids) + named["samples"][:, 0]).tolist())
            slots = np.repeat(*named["sequences"].T)
            for row, (slot, token, position) in enumerate(
                zip(slots, named["ids"][:, 0].tolist(), named["positions"][:, 0].tolist(), strict=True)
            ):
                runs[engine, slot][position] = len(self.ids)
                self.by_position[position].append(len(self.ids))
                self.ids.append(token)
                self.parents.append(runs[engine, slot].get(position - 1))
                self.places.append((len(self.steps), row))
            self.steps.append(merge(map(tables_of, parts)))

    def run_ending(self, record, tokens):
        """The record and its ancestors, oldest first, if they computed the end of `tokens`."""
        run = []
        while record is not None:
            if self.ids[record] != tokens[len(tokens) - 1 - len(run)]:
                return None
            run.append(record)
            record = self.parents[record]
        return run[::-1]

    def histories(self, tokens, before=None):
        """Each way in which the engine may have come by the caches of `tokens`, the most recent first: the
        records of all tokens, and how many of them were a hit."""
        for record in reversed(self.by_position[len(tokens) - 1]):
            run = (before is None or record < before) and self.run_ending(record, tokens)
            if not run:
                continue
            hit = len(tokens) - len(run)
            for earlier, _ in self.histories(tokens[:hit], run[0]) if hit else [([], 0)]:
                yield earlier + run, hit

    def table(self, key, records):
        """The rows of these records, or None if no step has such a table."""
        rows = [
            self.steps[step][key][row] if key in self.steps[step] else None
            for step, row in map(self.places.__getitem__, records)
        ]
        widths = [len(row) for row in rows if row is not None]
        if not widths:
            return None
        table = np.full(
            (len(rows), max(widths)),
            np.nan if key[0] == "output" else -1,
            np.float32 if key[0] == "output" else int,
        )
        for i, row in enumerate(rows):
            if row is not None:
                table[i, : len(row)] = row
            elif key[0] == "selection":
                table[i] = ALL
        return table

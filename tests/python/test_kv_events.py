"""A subscriber learns from --kv-events-config which prefixes hit. An installed vLLM decodes them."""

import json
import random
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from importlib.util import find_spec

import msgspec
import pytest
import zmq
from integer_models import CONFIGS, VOCAB, write_checkpoint
from serving import PATIENCE, Server, wait_for

BLOCK, TOPIC = 16, "kv@pod@model"
FLAGS = ["--device", "cpu", "--threads", 1, "--dtype", "float32", "--block-size", BLOCK]


class BlockStored(msgspec.Struct, tag=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str
    lora_name: None
    extra_keys: list[tuple[str] | None] | None = None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int]
    medium: str


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


class KVEventBatch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    data_parallel_rank: int


if find_spec("vllm"):
    from vllm.distributed.kv_events import KVEventBatch


class Subscriber:
    """Keeps each medium's blocks as prefixes. Parents must come first, and each store has one removal."""

    def __init__(self, context, folder, engine=0):
        self.replay = context.socket(zmq.DEALER)
        self.replay.connect(f"ipc://{folder}/replay" + (f"_dp{engine}" if engine else ""))
        self.engine = engine
        self.media, self.payloads, self.removals = defaultdict(dict), [], defaultdict(int)

    def catch_up(self):
        self.replay.send_multipart([b"", len(self.payloads).to_bytes(8)])
        while (frames := self.replay.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            assert frames[:3] == [b"", TOPIC.encode(), len(self.payloads).to_bytes(8)]
            self.payloads.append(frames[3])
            batch = msgspec.msgpack.decode(frames[3], type=KVEventBatch)
            assert batch.data_parallel_rank == self.engine
            for event in batch.events:
                self.take(event)

    def take(self, event):
        if type(event).__name__ == "AllBlocksCleared":
            self.media.clear()
            return
        blocks = self.media[event.medium]
        if type(event).__name__ == "BlockRemoved":
            self.removals[event.medium] += 1
            for name in event.block_hashes:
                del blocks[name]
            return
        assert event.block_size == BLOCK and len(event.token_ids) == BLOCK * len(event.block_hashes)
        salt = event.extra_keys[0][0] if event.extra_keys else None
        prefix = (salt,) if event.parent_block_hash is None else blocks[event.parent_block_hash]
        for i, name in enumerate(event.block_hashes):
            assert name not in blocks
            blocks[name] = prefix = (*prefix, *event.token_ids[i * BLOCK : (i + 1) * BLOCK])

    def predict(self, medium, salt, prompt):
        self.catch_up()
        known, length = set(self.media[medium].values()), 0
        while length + BLOCK < len(prompt) and (salt, *prompt[: length + BLOCK]) in known:
            length += BLOCK
        return length


@contextmanager
def publishing(build_dir, folder, kind, *flags):
    config = {"enable_kv_cache_events": True, "topic": TOPIC}
    config |= {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}
    context = zmq.Context()
    context.rcvtimeo, context.linger = PATIENCE * 1000, 0
    model = write_checkpoint(folder / kind, kind)
    try:
        with Server(build_dir, model, *FLAGS, *flags, "--kv-events-config", json.dumps(config)) as server:
            yield server, Subscriber(context, folder)
    finally:
        context.destroy()


def hit(server, salt, prompt):
    reply = server.complete(prompt, max_tokens=1, cache_salt=salt)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"] // BLOCK * BLOCK


def turns(count):
    """Conversations that grow. Each turn is (salt, prompt)."""
    rng = random.Random(1)
    talks = [None] * 8
    for number in range(count):
        i = rng.randrange(len(talks))
        if not talks[i] or len(talks[i][1]) > 800:
            talks[i] = (rng.choice([None, "tenant é"]), [number % VOCAB, number // VOCAB])
        talks[i] = (talks[i][0], talks[i][1] + rng.choices(range(VOCAB), k=rng.randint(1, 200)))
        yield talks[i]


CACHE_BYTES = {"dense": 50_000, "windowed": 90_000, "hybrid": 100_000}


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_device_s_blocks_are_those_that_hit(build_dir, tmp_path_factory, kind):
    rng, folder, hits = random.Random(2), tmp_path_factory.mktemp("e"), 0
    flags = ["--kv-cache-memory-bytes", CACHE_BYTES[kind] * 2]
    with publishing(build_dir, folder, kind, *flags) as (server, subscriber):
        for number, (salt, prompt) in enumerate(turns(120)):
            if number == 70:
                server.http.post("/reset_prefix_cache").raise_for_status()
                hit(server, None, [1])
                subscriber.catch_up()
                assert not subscriber.media["GPU"]
            expected = subscriber.predict("GPU", salt, prompt)
            assert hit(server, salt, prompt) == expected
            hits += expected > 0
            if kind == "dense":
                fork = prompt[: rng.randrange(len(prompt))] + rng.choices(range(VOCAB), k=40)
                assert subscriber.predict("GPU", salt, fork) == hit(server, salt, fork)
    assert hits > 30 and subscriber.removals["GPU"] > 30


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("medium", ["CPU", "STORAGE"])
def test_the_pool_s_blocks_are_those_that_hit(build_dir, tmp_path_factory, kind, medium):
    folder, hits = tmp_path_factory.mktemp("e"), 0
    pool = ["--kv-offloading-size", 0.0004] if medium == "CPU" else ["--kv-pool", f"file://{folder}/pool"]
    with publishing(build_dir, folder, kind, "--kv-cache-memory-bytes", "4M", *pool) as (server, subscriber):
        for salt, prompt in turns(50):
            server.http.post("/reset_prefix_cache").raise_for_status()
            server.settle_pool()
            expected = subscriber.predict(medium, salt, prompt)
            assert hit(server, salt, prompt) == expected
            hits += expected > 0
        assert hits > 10 and (medium == "STORAGE" or subscriber.removals["CPU"] > 10)


def test_subscribers_get_what_replay_has_and_a_stuck_one_holds_up_nothing(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("e")
    with publishing(build_dir, folder, "dense", "--kv-cache-memory-bytes", "4M") as (server, subscriber):
        live, stuck = (subscriber.replay.context.socket(zmq.SUB) for _ in range(2))
        stuck.rcvhwm = 1
        for socket in (stuck, live):
            socket.subscribe("kv@")
            socket.connect(f"ipc://{folder}/events")
        prompts = turns(10_000)
        wait_for(lambda: hit(server, *next(prompts)) >= 0 and live.poll(10), "the subscription")
        subscriber.replay.send_multipart([b"", b"short"])
        for _ in range(30):
            hit(server, *next(prompts))
        subscriber.catch_up()
        number = -1
        while number < len(subscriber.payloads) - 1:
            topic, digits, payload = live.recv_multipart()
            assert number in (-1, int.from_bytes(digits) - 1)
            number = int.from_bytes(digits)
            assert (topic.decode(), payload) == (TOPIC, subscriber.payloads[number])


@pytest.mark.parametrize(
    "config, complaint",
    [
        ({"endpont": "x"}, "no key 'endpont'"),
        ({"enable_kv_cache_events": True, "endpoint": "ipc:///no/such/folder/x"}, "cannot listen on ipc://"),
    ],
)
def test_a_config_that_cannot_work_is_refused(build_dir, toy_checkpoint, config, complaint):
    command = [build_dir / "latens", "run", toy_checkpoint, "a", "--device", "cpu"]
    result = subprocess.run(
        [*command, "--kv-events-config", json.dumps(config)], capture_output=True, text=True
    )
    assert result.returncode == 1 and complaint in result.stderr

"""Times one batch of streamed completions against a running server.

The workload is that of `latens bench latency` with the same flags, so the difference between the two
"End to end" figures is what HTTP costs. The client is one thread that parses nothing while it is timed.
"""

import argparse
import json
import random
import selectors
import socket
import statistics
import time


def make_request(input_len: int, output_len: int) -> bytes:
    body = {
        "prompt": [random.randrange(10, 250) for _ in range(input_len)],
        "cache_salt": str(random.getrandbits(64)),
        "max_tokens": output_len,
        "ignore_eos": True,
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "repetition_penalty": 1,
        "stream": True,
    }
    content = json.dumps(body)
    head = "POST /v1/completions HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


def time_batch(address: tuple[str, int], requests: list[bytes]) -> float:
    """Seconds from the first request to the end of the last reply."""
    connections = [socket.create_connection(address) for _ in requests]
    replies = [bytearray() for _ in requests]
    with selectors.DefaultSelector() as selector:
        start = time.perf_counter()
        for connection, request, reply in zip(connections, requests, replies, strict=True):
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, (connection, reply))
        while selector.get_map():
            for key, _ in selector.select():
                connection, reply = key.data
                received = connection.recv(1 << 16)
                reply += received
                if not received:
                    selector.unregister(connection)
                    connection.close()
        seconds = time.perf_counter() - start
    for reply in replies:
        if b'"finish_reason":"length"' not in reply:
            raise SystemExit(f"a request failed: {reply[-400:].decode(errors='replace')}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--num-iters", type=int, default=5)
    parser.add_argument("--num-iters-warmup", type=int, default=2)
    args = parser.parse_args()

    latencies = []
    for _ in range(args.num_iters_warmup + args.num_iters):
        requests = [make_request(args.input_len, args.output_len) for _ in range(args.batch_size)]
        latencies.append(time_batch((args.host, args.port), requests))
    latency = statistics.mean(latencies[args.num_iters_warmup :])
    print(f"Avg latency: {latency:.6f} seconds")
    print(f"End to end   {args.batch_size * args.output_len / latency:10.1f} tokens/s")


if __name__ == "__main__":
    main()

"""One server reads a prompt, and another writes the reply. They share a store:

latens serve MODEL --port 8100 --kv-pool URL --kv-transfer-config '{"kv_role": "kv_producer"}'
latens serve MODEL --port 8200 --kv-pool URL --kv-transfer-config '{"kv_role": "kv_consumer"}'
python prefill_decode.py http://127.0.0.1:8100 http://127.0.0.1:8200 '{"prompt": "Once upon a time"}'
"""

import json
import sys
import urllib.request
from typing import Any


def post(server: str, request: dict[str, Any]) -> bytes:
    route = "chat/completions" if "messages" in request else "completions"
    message = urllib.request.Request(
        f"{server}/v1/{route}", json.dumps(request).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(message) as reply:
        return bytes(reply.read())


def main() -> None:
    prefill, decode, text = sys.argv[1:]
    request = json.loads(text)
    # A producer answers only when the prompt is in the store, so the consumer computes just its last token.
    post(prefill, request | {"max_tokens": 1, "max_completion_tokens": 1, "stream": False})
    sys.stdout.buffer.write(post(decode, request))


if __name__ == "__main__":
    main()

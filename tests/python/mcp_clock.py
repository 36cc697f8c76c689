"""An MCP server on standard input and output, with one tool."""

import json
import sys

TIME = "It is high noon."
TOOL = {
    "name": "now",
    "description": "Tells the time.",
    "inputSchema": {"type": "object", "properties": {"zone": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


def answer(request):
    if request["method"] == "initialize":
        version = request["params"]["protocolVersion"]
        return {
            "protocolVersion": version,
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "clock", "version": "1"},
        }
    results = {"tools/list": {"tools": [TOOL]}, "tools/call": {"content": [{"type": "text", "text": TIME}]}}
    return results.get(request["method"], {})


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": answer(request)}), flush=True)

"""An MCP server of revision 2025-06-18 that needs only the standard library, so runs in a box too.

It handles one request at a time, so `hang` hangs all of it.
"""

import json
import os
import subprocess
import sys
import time

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
PIXEL += "AAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "mimeType": "image/png", "data": PIXEL}
FILE = {"type": "resource", "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "a"}}
notes, meta = [], {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


def add(note):
    notes.append(note)
    return text(" ".join(notes)) | {"structuredContent": {"count": len(notes)}}


def about():
    child = subprocess.Popen(["sleep", "999"])
    facts = {"pid": os.getpid(), "child": child.pid, "cwd": os.getcwd(), "env": dict(os.environ)}
    return text("") | {"structuredContent": facts}


def die():
    sys.exit("last words: " + " ".join(notes))


def learn(name):
    TOOLS[name] = lambda: text(name)
    send(method="notifications/tools/list_changed")
    return text("learned")


def report(done):
    progress = {"progressToken": meta.get("progressToken"), "progress": done, "total": 100}
    send(method="notifications/progress", params=progress)


def hang(held=None):
    report(0)
    time.sleep(999)


def tool_with_progress():
    for done in 0, 50, 100:
        report(done)
        time.sleep(0.05)
    return text("done")


TOOLS = {
    "add": add,
    "about": about,
    "die": die,
    "learn": learn,
    "hang": hang,
    "hoard": lambda: hang(b"x" * 200_000_000),
    "flood": lambda: text("x" * 5_000_000),
    "notes.list": lambda: text(" ".join(notes)),
    "2" + "long" * 25: lambda: text("long"),
    "a.b_c": lambda: text("first"),
    "a_b.c": lambda: text("second"),
    "broken_schema": None,
    # What MCP's conformance suite calls, once this server is named `test`.
    "simple_text": lambda: text("This is a simple text response for testing."),
    "image_content": lambda: {"content": [IMAGE]},
    "audio_content": lambda: {"content": [IMAGE | {"type": "audio", "mimeType": "audio/wav"}]},
    "embedded_resource": lambda: {"content": [FILE]},
    "multiple_content_types": lambda: {"content": [*text("Three:")["content"], IMAGE, FILE]},
    "error_handling": lambda: text("It went wrong.") | {"isError": True},
    "tool_with_progress": tool_with_progress,
    "trigger_tool_change": lambda: learn(f"tool{len(TOOLS)}"),
}
SCHEMAS = {
    "add": {"properties": {"note": {"type": "string"}}, "required": ["note"]},
    "broken_schema": {"properties": {"a": {"type": "nothing"}}},
}


def list_tools(cursor=0):
    """Ten to a page."""
    start = int(cursor)
    tools = [
        {
            "name": name,
            "inputSchema": {"type": "object", **SCHEMAS.get(name, {})},
            "annotations": {"readOnlyHint": name == "notes.list"},
        }
        for name in list(TOOLS)[start : start + 10]
    ]
    return {"tools": tools} | ({"nextCursor": str(start + 10)} if len(tools) == 10 else {})


METHODS = {
    "initialize": lambda **_: {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {"listChanged": True}},
        "serverInfo": {"name": "notes", "version": "1"},
    },
    "tools/list": list_tools,
    "tools/call": lambda name, arguments: TOOLS[name](**arguments),
}


def answer(request):
    params = request.get("params") or {}
    meta.update(params.pop("_meta", {}))
    if request.get("method") in METHODS:
        return {"id": request["id"], "result": METHODS[request["method"]](**params)}
    return {"id": request.get("id"), "error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    if not os.path.exists(os.environ.get("NEEDS", ".")):
        sys.exit("something is missing")
    print("A banner, which is not JSON", flush=True)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            send(**answer(request))

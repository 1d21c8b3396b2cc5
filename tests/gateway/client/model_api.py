"""A stand-in for the paid model APIs, on loopback. It answers from a script."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


def message(stop_reason, *content):
    """A reply of Anthropic's Messages API."""
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": "model"}
    usage = {"input_tokens": 1, "output_tokens": 1}
    return reply | {"content": content, "stop_reason": stop_reason, "usage": usage}


def tool_uses(*calls, **fields):
    """The `tool_use` blocks for some (name, input)."""
    return [
        {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": input, **fields}
        for number, (name, input) in enumerate(calls)
    ]


def response(*output):
    """A reply of OpenAI's Responses API."""
    reply = {"id": "resp_1", "object": "response", "created_at": 0, "model": "model"}
    return reply | {
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


LAST_MESSAGE = message("end_turn", {"type": "text", "text": "Done."})
LAST_RESPONSE = response(
    {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    | {"content": [{"type": "output_text", "text": "Done.", "annotations": []}]}
)


def _events(reply):
    """A reply of the Messages API, as it is streamed."""

    def event(type, **fields):
        return f"event: {type}\ndata: {json.dumps({'type': type} | fields)}\n\n"

    yield event("message_start", message=reply | {"content": [], "stop_reason": None})
    for index, block in enumerate(reply["content"]):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield event("content_block_start", index=index, content_block=block | empty)
        yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta={"stop_reason": reply["stop_reason"]}, usage=reply["usage"])
    yield event("message_stop")


@contextmanager
def model_api(*replies):
    """Serve the replies in turn. Yields the `requests`, and the `env` that leads the SDKs here."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            reply, streams = replies[len(requests) - 1], requests[-1].get("stream")
            self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
            self.end_headers()
            self.wfile.write(("".join(_events(reply)) if streams else json.dumps(reply)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {name: None for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_"))}
        env |= {"no_proxy": "*", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        for vendor in "ANTHROPIC", "OPENAI":
            env[f"{vendor}_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
            env[f"{vendor}_API_KEY"] = "stand-in"
        try:
            yield SimpleNamespace(requests=requests, env=env)
        finally:
            server.shutdown()

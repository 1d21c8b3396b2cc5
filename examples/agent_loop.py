"""A tool-calling agent on Anthropic's Messages API, with a computer of its own.

pip install anthropic
export ANTHROPIC_API_KEY=… TOWLINE_TOKEN=…
python examples/agent_loop.py MODEL "How many primes are there below a million?"
"""

import json
import sys
from typing import Any

from anthropic import Anthropic
from towline import RpcError, SyncSession, connect_sync
from towline.images import replace_images

MAX_TURNS = 50


def use_tool(session: SyncSession, request: Any) -> dict[str, Any]:
    """Run one of the model's tool calls. Pictures go back as pictures, and errors as errors."""
    print(f"→ {request.name} {json.dumps(request.input)}", file=sys.stderr)
    answer = {"type": "tool_result", "tool_use_id": request.id}
    images = []

    def attach(mime: str, data: str) -> str:
        images.append(
            {"type": "image", "source": {"type": "base64", "media_type": mime, "data": data}}
        )
        return "attached"

    try:
        result = replace_images(session.call(request.name, **request.input), attach)
    except RpcError as error:
        return answer | {"content": str(error), "is_error": True}
    return answer | {"content": [{"type": "text", "text": json.dumps(result)}, *images]}


def main(model: str, task: str) -> None:
    api = Anthropic()
    messages: list[Any] = [{"role": "user", "content": task}]
    with connect_sync(label="agent") as session:
        tools = session.call("tools:list", format="anthropic")["tools"]
        for _ in range(MAX_TURNS):
            reply = api.messages.create(
                model=model, max_tokens=4096, tools=tools, messages=messages
            )
            results = [use_tool(session, b) for b in reply.content if b.type == "tool_use"]
            if not results:
                print("".join(block.text for block in reply.content if block.type == "text"))
                return
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
    sys.exit(f"No answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

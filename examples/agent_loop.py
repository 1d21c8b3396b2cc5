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
from towline.results import render

MAX_TURNS = 50
#: A request may have 100 pictures and 32 MB.
MAX_PICTURES, MAX_PICTURE_CHARS = 90, 24_000_000
CUT_OFF = "This call was cut off at the limit of tokens, and not run. Do it in smaller steps."


def use_tool(
    session: SyncSession, tools: list[Any], request: Any, is_cut_off: bool
) -> dict[str, Any]:
    """Run one of the model's tool calls. Pictures go back as pictures, and errors as errors."""
    print(f"→ {request.name} {json.dumps(request.input)}", file=sys.stderr)
    answer = {"type": "tool_result", "tool_use_id": request.id}

    def failure(text: str) -> dict[str, Any]:
        return answer | {"content": [{"type": "text", "text": text}], "is_error": True}

    if is_cut_off:
        return failure(CUT_OFF)
    if request.name not in (tool["name"] for tool in tools):
        return failure(f"You have no tool named {request.name}.")
    try:
        text, pictures = render(session.call(request.name, **request.input))
    except RpcError as error:
        return failure(str(error))
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": mime, "data": data}}
        for mime, data in pictures
    ]
    return answer | {"content": [{"type": "text", "text": text}, *images]}


def drop_old_pictures(results: list[dict[str, Any]]) -> None:
    """Replace the pictures that no longer fit a request, oldest first."""
    images = [block for each in results for block in each["content"] if block["type"] == "image"]
    chars = 0
    for count, image in enumerate(reversed(images), 1):
        chars += len(image["source"]["data"])
        if count > MAX_PICTURES or chars > MAX_PICTURE_CHARS:
            del image["source"]
            image.update(type="text", text="[An old picture was here.]")


def main(model: str, task: str) -> None:
    api = Anthropic()
    messages: list[Any] = [{"role": "user", "content": task}]
    all_results: list[dict[str, Any]] = []
    with connect_sync(label="agent") as session:
        tools = session.call("tools:list", format="anthropic")["tools"]
        for _ in range(MAX_TURNS):
            reply = api.messages.create(
                model=model, max_tokens=8000, tools=tools, messages=messages
            )
            if reply.stop_reason == "end_turn":
                print("".join(block.text for block in reply.content if block.type == "text"))
                return
            requests = [block for block in reply.content if block.type == "tool_use"]
            if not requests or reply.stop_reason not in ("tool_use", "max_tokens"):
                sys.exit(f"The model stopped without an answer: {reply.stop_reason}")
            cut_off = reply.content[-1] if reply.stop_reason == "max_tokens" else None
            results = [use_tool(session, tools, call, call is cut_off) for call in requests]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
            all_results += results
            drop_old_pictures(all_results)
    sys.exit(f"No answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

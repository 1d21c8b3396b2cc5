"""Score 100 attempts at a task side by side, each in a box of its own.

TOWLINE_TOKEN=… python examples/rollouts.py
"""

import asyncio

from towline import connect

CHECK = "python3 -c 'from solution import is_even; assert is_even(4) and not is_even(7)'"


async def rollout(number: int) -> bool:
    attempt = f"def is_even(n): return n % 2 == {number % 4}"  # where your model would come in
    # If the gateway is full, `connect` waits its turn.
    async with connect(label=f"rollout {number}", wait=300) as session:
        await session.call("file:write", path="solution.py", content=attempt)
        result = await session.call("bash:run", command=CHECK)
        return bool(result["exit_code"] == 0)


async def main() -> None:
    scores = await asyncio.gather(*map(rollout, range(100)))
    print(f"{sum(scores)} of {len(scores)} passed")


if __name__ == "__main__":
    asyncio.run(main())

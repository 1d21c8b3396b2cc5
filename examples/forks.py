"""Prepare a repository once, try 64 fixes in forks of it, and grade each in a fork of its own.

The repository is Towline's, with a bug put in.

TOWLINE_TOKEN=… python examples/forks.py [ROLLOUTS]
"""

import asyncio
import subprocess
import sys
from pathlib import Path

from towline import Session, connect

PREPARE = """set -e
mkdir repo && tar -xf repo.tar -C repo && cd repo
sed -i 's/return code in .*/return code == _NORMAL/' schemas/closing.py
git init -q && git add -A && git -c user.name=Example -c user.email=none commit -qm Task
try() { sed -i "s/return code == _NORMAL/return $1/" schemas/closing.py; }
"""
#: Where your model would come in. Only the first is right.
FIXES = ["code in (_NORMAL, _NO_CODE)", "code == _NO_CODE", "code >= _NORMAL", "True"]
HIDDEN_TEST = """
from schemas.closing import client_ends_session
assert [code for code in range(1000, 1016) if client_ends_session(code)] == [1000, 1005]
"""


async def succeeds(session: Session, command: str) -> bool:
    return bool((await session.call("bash:run", command=command))["exit_code"] == 0)


async def grade(attempt: Session) -> bool:
    """The hidden test goes into a fork, so the attempt never sees it, and could carry on."""
    async with attempt.fork() as grader:
        await grader.call("file:write", path="repo/hidden_test.py", content=HIDDEN_TEST)
        return await succeeds(grader, "python3 hidden_test.py")


async def rollout(base: Session, prepared: str, number: int) -> bool:
    async with base.fork(prepared) as attempt:
        if number == 0:  # this one takes a wrong turn, and is rewound
            await succeeds(attempt, "git rm -qr schemas; cd /")
            await attempt.restore(prepared)
        # The shell is still in the repository, and knows `try`.
        await succeeds(attempt, f"try '{FIXES[number % len(FIXES)]}'")
        return await grade(attempt)


async def main(repository: bytes, count: int) -> None:
    async with connect() as base:
        await base.upload(repository, "repo.tar")
        if not await succeeds(base, PREPARE):
            raise SystemExit("The repository could not be prepared. The box needs git.")
        prepared = await base.checkpoint()
        scores = await asyncio.gather(*(rollout(base, prepared, n) for n in range(count)))
    print(f"{sum(scores)} of {len(scores)} passed")


if __name__ == "__main__":
    root = Path(__file__).parent.parent
    archive = subprocess.check_output(["git", "archive", "HEAD"], cwd=root)
    asyncio.run(main(archive, int(sys.argv[1]) if sys.argv[1:] else 64))

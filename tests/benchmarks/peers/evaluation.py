"""One Inspect evaluation, on Towline and on Inspect's own Docker sandbox, from the same files.

`python -m tests.benchmarks.peers.evaluation [SAMPLES]` measures this row alone.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measure import report
from tests.rigs import dockerd, frameworks, rootfs
from tests.sandbox.images.hosts import Host

SAMPLES = 200
#: What Inspect writes for a task that has none, with an image that is already there.
COMPOSE = f"""
services:
  default:
    image: {dockerd.IMAGE}
    x-local: true
    command: tail -f /dev/null
    network_mode: none
    stop_grace_period: 1s
    init: true
"""
#: No model is called, so that only the sandbox is timed. Every third answer is wrong.
EVALUATION = """
import json, sys, time
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def scripted():
    async def solve(state, generate):
        await sandbox().exec(["ls", "-l"])
        number = (await sandbox().exec(["cat", "number"])).stdout
        factor = 2 if int(number) % 3 else 3
        await sandbox().write_file("solve.sh", f"echo $(({number} * {factor}))")
        await sandbox().exec(["sh", "-c", "sh solve.sh > answer"])
        return state
    return solve

@scorer(metrics=[accuracy()])
def doubled():
    async def score(state, target):
        return Score(value=int((await sandbox().read_file("answer")).strip() == target.text))
    return score

numbers = range(1, int(sys.argv[2]) + 1)
samples = [Sample("Double it.", target=str(2 * n), files={"number": str(n)}) for n in numbers]
task = Task(samples, solver=scripted(), scorer=doubled(), sandbox=(sys.argv[1], "compose.yaml"))
began = time.perf_counter()
[log] = eval(task, model="mockllm/model", display="none")
seconds = time.perf_counter() - began
assert log.status == "success", log.error.message
print(json.dumps([seconds, {each.id: each.scores["doubled"].value for each in log.samples}]))
"""


def measure(directory, samples=SAMPLES):
    """Return each contestant's milliseconds, with Inspect's default concurrency for it."""
    directory.mkdir()
    inspect = frameworks.install("inspect-ai", directory / "client")
    (directory / "compose.yaml").write_text(COMPOSE)

    def evaluate(sandbox, **env):
        for count in 1, samples:  # the first compiles Inspect's modules
            code, output = inspect.run(
                "python", "-c", EVALUATION, sandbox, count, cwd=directory, **env
            )
            assert code == 0, output
        seconds, scores = json.loads(output.splitlines()[-1])
        assert scores == {str(n): int(n % 3 > 0) for n in range(1, samples + 1)}, scores
        return seconds * 1000

    host = Host(directory)
    host.image("import", rootfs.tarball(), dockerd.IMAGE)
    with host.serving() as gateway:
        ours = evaluate("towline", TOWLINE_URL=gateway.url)
    programs = dockerd.newer_docker()  # Inspect needs version 24 or later
    (directory / "docker").mkdir()
    (directory / "docker/cli-plugins").symlink_to(programs)
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "DOCKER_CONFIG": str(directory / "docker")}
    with dockerd.dockerd(program=programs / "dockerd") as engine:
        theirs = evaluate("docker", DOCKER_HOST=engine.url, **env)
    return {"Towline": ours, "Docker": theirs}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, ms in measure(Path(folder, "evaluation"), *map(int, sys.argv[1:])).items():
            report(name, ms, "ms")

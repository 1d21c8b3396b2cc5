"""Whole runs of each framework, and the manual's examples. Only the model is a stand-in."""

import json
import shlex

import pytest

from tests.gateway.client.model_api import LAST_MESSAGE, message, model_api, tool_uses
from tests.gateway.frameworks.test_dockerfile import write
from tests.harness import ROOT
from tests.test_docs import blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PAGE = ROOT / "docs/frameworks.md"
INSPECT, DEEPAGENTS, PYDANTIC_AI, BUILD = blocks(PAGE, "python")
[HARBOR] = map(shlex.split, blocks(PAGE, "sh"))

DOCKERFILE = """
FROM python:3.13-slim
RUN useradd -m app
ENV PORT=Bergen
USER app
WORKDIR /app
COPY tides.txt .
"""
NETWORK = "$(curl -sf $SITE || echo offline)"
TASK = {
    "instruction.md": "Write the port and the time of high water to /app/answer.",
    "task.toml": """
        [environment]
        memory_mb = 512
        network_mode = "no-network"
        env = {TIDE = "high"}
        [verifier]
        user = "root"
        network_mode = "public"
    """,
    "environment/Dockerfile": DOCKERFILE,
    "environment/tides.txt": "6:12",
    "solution/solve.sh": f"""#!/bin/sh
        echo $(whoami) $PORT $TIDE $(cat tides.txt) {NETWORK} > answer
    """,
    "tests/test.sh": f"""#!/bin/bash
        echo "$(whoami) is {NETWORK}" > /logs/verifier/seen
        [ "$(cat /app/answer)" = "app Bergen high 6:12 offline" ]
        echo $((! $?)) > /logs/verifier/reward.txt
    """,
}
#: Prints what a command prints in the sandbox that the task's folder gives, or the error.
PROBE = """
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.tool import text_editor
from inspect_ai.util import sandbox

@solver
def probe():
    async def solve(state, generate):
        await text_editor()(command="create", path="/tmp/edited", file_text="edited")
        print((await sandbox().exec(["sh", "-c", sys.argv[1]])).stdout, end="")
        return state
    return solve

task = Task([Sample("?", metadata={"port": "Oslo"})], solver=probe(), sandbox="docker")
[log] = eval(task, model="mockllm/model", sandbox="towline", display="none")
print(log.error.message if log.error else "", end="")
"""


@pytest.mark.parametrize(
    ("extra", "source", "tool", "command", "printed"),
    [
        ("inspect-ai", INSPECT, "bash", "cat tides.txt", "HW 6:12"),
        ("deepagents", DEEPAGENTS, "execute", "echo $USER@$HOME", "root@/root"),
        ("pydantic-ai", PYDANTIC_AI, "execute", "echo $USER@$HOME", "root@/root"),
    ],
    ids=["inspect-ai", "deepagents", "pydantic-ai"],
)
def test_the_manuals_agents(run, extra, source, tool, command, printed):
    call = message("tool_use", *tool_uses((tool, {"command": command})))
    with model_api(call, LAST_MESSAGE) as api:
        run(extra, "python", "-c", source, **api.env)
    assert printed in json.dumps(api.requests[1]["messages"][-1])


CANCELLED_WHILE_OPENING = """
import anyio
from towline.adapters.pydantic_ai import TowlineWorkspace

async def main():
    with anyio.move_on_after(0):
        async with TowlineWorkspace() as workspace:
            await workspace.working_dir()
    with anyio.fail_after(20):
        await (await workspace.session()).wait_closed()

anyio.run(main)
"""


def test_a_workspace_that_is_cancelled_as_it_opens_is_closed(run):
    run("pydantic-ai", "python", "-c", CANCELLED_WHILE_OPENING)


def test_the_manuals_build(run, tmp_path):
    write(tmp_path / "tasks/tides", TASK)
    assert run("pydantic-ai", "python", "-c", BUILD) == "/app\n\n"


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_a_harbor_task(run, tmp_path, agent, reward):
    write(tmp_path / "tasks/tides", TASK)
    run("harbor", *(agent if word == "oracle" else word for word in HARBOR))
    [file] = tmp_path.glob("jobs/*/*/result.json")
    result = json.loads(file.read_text())
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"] == {"reward": reward}
    assert (file.parent / "verifier/seen").read_text() == "root is online\n"


def test_a_harbor_task_that_names_an_image(run, tmp_path):
    task = {name: content for name, content in TASK.items() if "Dockerfile" not in name} | {
        "task.toml": '[environment]\ndocker_image = "python:3.13-slim"\nworkdir = "/app"',
        "tests/test.sh": "#!/bin/sh\ngrep -c 'root 6:12 online' answer > /logs/verifier/reward.txt",
    }
    write(tmp_path / "tasks/tides", task)
    run("harbor", *HARBOR)
    assert [file.read_text() for file in tmp_path.glob("jobs/*/*/verifier/reward.txt")] == ["1\n"]


def test_harbor_refuses_several_containers(run, tmp_path):
    write(tmp_path / "tasks/tides", TASK | {"environment/docker-compose.yaml": "services: {}"})
    assert "one box" in run("harbor", *HARBOR, code=1)


@pytest.mark.parametrize(
    ("compose", "printed"),
    [
        (None, "app /app Bergen edited offline"),
        (
            """{default: {build: ., user: root, working_dir: /srv, mem_limit: 1gb, init: true,
                command: tail -f /dev/null, environment: ["PORT=${SAMPLE_METADATA_PORT}$$"]}}""",
            "root /srv Oslo$ edited online",
        ),
        ("{default: {build: .}}\nnetworks: {default: {internal: true}}", "edited offline"),
        ("{default: {build: ., network_mode: '${SAVED:-bridge}'}}", "edited offline"),
        ("{default: {build: {dockerfile: serving}}}", "(CMD serve): a box starts no command"),
        ("{a: {image: a}, b: {image: b}}", "several containers: a, b"),
        ("{a: {image: a, command: serve, volumes: [b]}}", "settings of a: command, volumes"),
    ],
    ids=["dockerfile", "compose", "internal", "dotenv", "cmd", "several", "settings"],
)
def test_an_inspect_task_for_docker(run, tmp_path, compose, printed):
    write(tmp_path, {"Dockerfile": DOCKERFILE, "tides.txt": "", ".env": "SAVED=none"})
    write(tmp_path, {"serving": f"{DOCKERFILE}CMD serve"})
    if compose:
        write(tmp_path, {"compose.yaml": f"services: {compose}"})
    command = f"echo $(whoami) $PWD $PORT $(cat /tmp/edited) {NETWORK}"
    assert printed in run("inspect-ai", "python", "-c", PROBE, command)

"""Two replicas behind real nginx, configured by deploy/nginx.conf."""

import time
from contextlib import ExitStack

import pytest
from websockets import InvalidStatus

from tests.benchmarks.measure import Session
from tests.deploy.routing import RoutingSuite, front_door, session_on_each_replica
from tests.harness import ROOT, TOKEN, alive, run_gateway, wait_for
from tests.rigs.daemon import free_port
from tests.rigs.nginx import nginx
from tests.sandbox.providers.suite import processes_with, start_daemons

pytestmark = pytest.mark.slow

CONFIG = {
    "server": {"replica": "${POD_NAME}", "max_sessions": 3, "drain_timeout": 30},
    "resources": {"bash": {}},
}


@pytest.fixture
def replicas(tmp_path):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(run_gateway(tmp_path / name, CONFIG, env={"POD_NAME": name}))
            for name in ("one", "two")
        }


@pytest.fixture
def front(replicas, tmp_path):
    port = free_port()
    site = (ROOT / "deploy/nginx.conf").read_text().replace("/var/log/nginx", str(tmp_path))
    for shipped, ours in (8765, port), (8771, replicas["one"].port), (8772, replicas["two"].port):
        site = site.replace(f":{shipped}", f":{ours}")
    with nginx(tmp_path, site):
        yield front_door(f"127.0.0.1:{port}")


def refusal(front, query, token=TOKEN):
    with pytest.raises(InvalidStatus) as refused:
        front.connect(query, token)
    return refused.value.response


class TestNginx(RoutingSuite):
    pass


def test_killing_a_replica_spares_the_other_and_leaves_no_process(front, replicas):
    with session_on_each_replica(front) as clients:
        marks = {name: start_daemons(client) for name, client in clients.items()}
        doomed = [*replicas["one"].descendants(), *processes_with(marks["one"])]
        assert len(processes_with(marks["one"])) == 3
        survivor = clients["two"]
        call = survivor.start("bash:run", command="until [ -e go ]; do sleep 0.1; done; echo done")

        replicas["one"].process.kill()

        wait_for(lambda: not alive(doomed))
        assert len(processes_with(marks["two"])) == 3
        survivor.sh("touch go", shell="another")
        assert survivor.finish(call)["stdout"] == "done\n"
        for _ in range(2):
            with front.connect() as newcomer:
                assert newcomer.call("session:info")["replica"] == "two"
        assert refusal(front, "replica=one").status_code == 502


def test_a_draining_replica_finishes_its_calls_while_newcomers_go_elsewhere(front, replicas):
    with front.connect("replica=one") as client:
        call = client.start("bash:run", command="echo begun; sleep 5; echo done")
        client.next_event(call)
        replicas["one"].process.terminate()
        wait_for(lambda: replicas["one"].get("/readyz")[0] == 503)
        with front.connect() as first, front.connect() as second, front.connect() as third:
            assert {c.call("session:info")["replica"] for c in (first, second, third)} == {"two"}
        assert client.finish(call)["stdout"] == "begun\ndone\n"


@pytest.mark.timeout(300, func_only=True)
def test_a_client_too_busy_to_read_keeps_its_session(front):
    with Session(front) as session:  # which reads only when asked
        call = session.start("bash:run", command="yes $(seq 100) | head -c 100M", timeout=600)
        time.sleep(75)  # nginx's own timeout is 60 s
        assert session.finish(call)["exit_code"] == 0


def test_when_all_are_full_the_client_is_told_to_retry(front):
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(front.connect())
        response = refusal(front, "")
    assert response.status_code == 503 and response.headers["Retry-After"]


def test_a_sign_on_proxys_cookie_gets_through(front):
    assert front.get("/healthz", {"Cookie": "sso=" + "c" * 60_000}) == (200, "ok\n")


def test_an_unknown_replica_is_refused(front):
    assert refusal(front, "replica=three").status_code == 421


def test_a_token_in_the_query_reaches_no_log(front, replicas, tmp_path):
    replicas["one"].process.kill()
    replicas["one"].process.wait()
    assert refusal(front, f"replica=one&token={TOKEN}", None).status_code == 502
    wait_for(lambda: " 502 " in (tmp_path / "towline.log").read_text())
    assert not [log for log in tmp_path.glob("*.log") if TOKEN in log.read_text()]

"""The spare that bubblewrap keeps by default."""

import pytest

from tests.harness import alive, run_gateway, wait_for

SHELL = {"resources": {"bash": {}}}


def spare_of(gateway):
    """Use a box, and return the processes of the spare that is then made."""
    with gateway.connect() as client:
        client.sh("touch used")
    wait_for(lambda: "\ntowline_spare_boxes 1" in metrics(gateway))
    wait_for(lambda: len(gateway.named("bash")) == 1)
    return gateway.boxed("bash", "python3")


def metrics(gateway):
    return gateway.get("/metrics", {"Authorization": f"Bearer {gateway.token}"})[1]


def test_one_is_kept_from_the_first_box_on_and_goes_with_its_session(tmp_path):
    with run_gateway(tmp_path, SHELL) as gateway:
        # A gateway that starts later, and is told to keep a spare, has had the time to make one.
        with run_gateway(tmp_path / "eager", SHELL | {"box": {"spares": 1}}) as eager:
            wait_for(lambda: "\ntowline_spare_boxes 1" in metrics(eager))
        assert not gateway.descendants()
        spare = spare_of(gateway)
        with gateway.connect() as client:
            assert client.sh("ls; sleep 999 &") == ""
            assert wait_for(lambda: gateway.named("sleep"))[0].parent() in spare
        wait_for(lambda: not alive(spare))


def test_its_loss_is_logged_with_the_session_that_took_it(tmp_path):
    with run_gateway(tmp_path, SHELL) as gateway:
        spare = spare_of(gateway)
        with gateway.connect() as client:
            session = client.call("session:open", resource="box")["id"]
            spare[0].kill()
            wait_for(lambda: "A box was lost" in gateway.log)
        assert f"session={session} A box was lost" in gateway.log


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_it_goes_with_the_gateway(tmp_path, ending):
    with run_gateway(tmp_path, SHELL) as gateway:
        spare = spare_of(gateway)
        getattr(gateway.process, ending)()
        wait_for(lambda: not alive(spare))


@pytest.mark.parametrize("replaced", ["notes", "project/config.json"])
def test_it_is_not_used_once_a_file_that_it_mounts_or_hides_is_replaced(tmp_path, replaced):
    (tmp_path / "notes").write_text("old\n")
    mounts = [{"source": "../notes", "target": "/notes"}, {"source": ".", "target": "/project"}]
    with run_gateway(tmp_path / "project", SHELL | {"box": {"mounts": mounts}}) as gateway:
        spare = spare_of(gateway)
        (tmp_path / "saved").write_text("new\n")
        (tmp_path / "saved").rename(tmp_path / replaced)  # as editors save
        with gateway.connect() as client:
            seen = client.bash("cat /notes /project/config.json")["stdout"]
        assert seen == (tmp_path / "notes").read_text()
        wait_for(lambda: not alive(spare))

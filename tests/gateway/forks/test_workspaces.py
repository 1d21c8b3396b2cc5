"""Holding a workspace: one session at a time."""

import glob

import pytest
from websockets.exceptions import ConnectionClosed

from tests.gateway.forks.helpers import refusal, save
from tests.gateway.sample import session_id
from tests.harness import TIMEOUT


def test_one_session_follows_another_at_once(gateway):
    for number in range(5):
        with gateway.connect("workspace=diary") as client:
            assert client.sh("echo >> days; wc -l < days") == f"{number + 1}\n"
    with gateway.connect() as client:
        client.call("workspace:delete", name="diary")
        client.call("session:open", resource="box", options={"workspace": "diary"})
        assert client.sh("ls") == ""


def test_a_second_session_is_told_and_may_join_or_take_over(gateway, client):
    with gateway.connect("workspace=shared") as first:
        first.sh("touch file; mine=1")
        id = first.call("session:reset")["id"]
        first.sh("mine=2")
        status, words = refusal(gateway, "workspace=shared")
        assert status == 409 and id in words
        listed = client.call("workspace:list")["workspaces"]
        assert [each["session"] for each in listed if each["name"] == "shared"] == [id]
        client.error("workspace:delete", name="shared")
        assert refusal(gateway, "workspace=shared&if_held=steal")[0] == 400
        with gateway.connect("workspace=shared&if_held=join") as guest:
            assert guest.sh("echo $mine *") == "2 file\n"
        with gateway.connect("workspace=shared&if_held=take_over") as second:
            assert second.sh("echo $mine *") == "file\n"
        with pytest.raises(ConnectionClosed, match="took the workspace over"):
            first.socket.recv(TIMEOUT)


def test_taking_over_needs_no_second_place(gateway):
    token = "token-for-one-session"
    with gateway.connect("workspace=own&linger=600", token) as first:
        first.sh("touch file")
        first.drop()
    with gateway.connect("workspace=own&if_held=take_over", token) as second:
        assert second.sh("ls") == "file\n"


def test_restore_and_reset_in_a_workspace(gateway):
    with gateway.connect("workspace=undo") as client:
        client.sh("touch good; step=1")
        saved = save(client, name="good")
        client.sh("rm good; touch bad; step=2")
        client.call("session:restore", checkpoint=saved)
        assert client.sh("touch after; echo $step *") == "1 after good\n"
        client.start("session:reset")
        assert client.sh("echo $step *") == "after good\n"
    with gateway.connect("workspace=undo") as client:
        assert client.sh("echo *") == "after good\n"
    with gateway.connect("workspace=seeded&checkpoint=good") as client:
        assert client.sh("echo $step *") == "1 good\n"


def test_a_checkpoint_builds_on_an_earlier_session_s_named_one(gateway):
    with gateway.connect("workspace=daily") as client:
        client.sh("head -c 1M /dev/zero > archive; echo 1 > day; touch gone; sleep 0.02")
        save(client, name="monday")
        client.sh("touch late")
        save(client)
    with gateway.connect("workspace=daily") as client:
        client.sh("echo 2 > day; rm gone")
        save(client, name="tuesday")
        copies = "data/towline/checkpoints/*/items/*/files/workspace/archive"
        assert len(glob.glob(copies, root_dir=gateway.directory)) == 1
        with gateway.connect("checkpoint=tuesday") as child:
            assert child.sh("echo *; cat day") == "archive day late\n2\n"
    with gateway.connect("workspace=daily") as client:
        for name in "monday", "tuesday":
            client.call("checkpoint:delete", checkpoint=name)
        client.call("session:restore", checkpoint=save(client))
        assert client.sh("echo *; cat day") == "archive day late\n2\n"


def test_hard_links_from_a_checkpoint_stay_as_each_session_leaves_them(gateway, client):
    client.sh("echo 1 > a; ln a b; ln a c; ln a d")
    with gateway.connect(f"workspace=linked&checkpoint={save(client)}") as first:
        first.sh("echo 2 >> a; rm c d; echo other > c")
    with gateway.connect("workspace=linked") as second:
        assert second.sh("echo 3 >> b; cat a c; ls -A") == "1\n2\n3\nother\na\nb\nc\n"


def test_tickets(gateway, client):
    def ticket(**params):
        return client.call("ticket:create", **params)["ticket"]

    assert refusal(gateway, "workspace=any", token=ticket())[0] == 403
    joining = "workspace=page&if_held=join"
    with (
        gateway.connect(joining, ticket(owner="ann")) as first,
        gateway.connect(joining, ticket(owner="ann")) as second,
        gateway.connect(joining, ticket(owner="bob")) as stranger,
        gateway.connect(joining),
    ):
        assert session_id(first) == session_id(second) != session_id(stranger)
        assert refusal(gateway, joining, token=ticket(inherit_owner=True))[0] == 403

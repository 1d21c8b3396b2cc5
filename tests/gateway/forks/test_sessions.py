"""Checkpoints on the wire: their order among calls, plugins' hooks, options and who may do what."""

import re

import pytest

from tests.gateway.forks.helpers import fork, refusal, save
from tests.gateway.sample import session_id
from tests.harness import wait_for


def ticket(client, **params):
    return client.call("ticket:create", **params)["ticket"]


def test_pipelined_calls_fall_before_or_after(gateway, client):
    client.sh("true")
    client.start("bash:run", command="sleep .3; echo 1 >> log; n=1")
    first = client.start("session:checkpoint", name="pipelined")
    client.start("bash:run", command="sleep .1; echo 2 >> log; n=2")
    second = client.start("session:checkpoint")
    graded = client.start("bash:run", command="sleep .1; echo 3 >> log; cat log")
    client.start("session:restore", checkpoint="pipelined")
    after = client.start("bash:run", command="cat log; echo n=$n")
    client.start("session:reset")
    fresh = client.start("bash:run", command="ls")
    assert client.finish(first)["not_saved"] == []
    assert client.finish(graded)["stdout"] == "1\n2\n3\n"
    assert client.failure(after).code == -32800  # a reset waits for nothing
    assert client.finish(fresh)["stdout"] == ""
    with gateway.connect(f"checkpoint={client.finish(second)['checkpoint']}") as child:
        assert child.sh("cat log; echo n=$n") == "1\n2\nn=2\n"
        child.start("session:restore", checkpoint="pipelined")
        assert child.sh("cat log; echo n=$n") == "1\nn=1\n"


def test_a_waiting_checkpoint_can_be_cancelled(client):
    client.next_event(client.start("bash:run", command="echo; sleep 600", shell="slow"))
    saving = client.start("session:checkpoint", wait=600)
    later = client.start("bash:run", command="echo later")
    assert client.call("session:info")
    client.call("call:cancel", id=saving)
    assert client.failure(saving).code == -32800
    assert client.finish(later)["stdout"] == "later\n"


def test_restore_keeps_the_id_and_the_guests_and_ends_the_calls(gateway, client):
    id, saved = session_id(client), save(client)
    with gateway.connect(f"session={id}") as guest:
        stuck = guest.start("bash:run", command="touch new; echo; sleep 600")
        guest.next_event(stuck)
        assert client.call("session:restore", checkpoint=saved, wait=0) == {"checkpoint": saved}
        assert guest.failure(stuck).code == -32800
        assert guest.sh("ls") == "" and session_id(guest) == id
        assert guest.error("session:restore", checkpoint=saved).code == -32005


def test_a_failed_restore_loses_nothing(gateway, client):
    with gateway.connect("cwd=/workspace/gone") as other:
        other.sh("cd /; rmdir /workspace/gone; touch /workspace/gone")
        cannot_start = save(other)
        client.sh("kept=1; touch file")
        running = client.start("bash:run", command="echo; sleep 600", shell="slow")
        client.next_event(running)
        assert "absent" in client.error("session:restore", checkpoint="absent", wait=0).message
        assert "gone" in client.error("session:restore", checkpoint=cannot_start, wait=0).message
    assert client.sh("echo $kept *") == "1 file\n"
    assert client.call("call:cancel", id=running)["cancelled"]


def test_an_unknown_checkpoint_is_refused_at_connect_and_spends_no_ticket(gateway, client):
    secret = ticket(client, owner="someone")
    status, words = refusal(gateway, "checkpoint=absent", token=secret)
    assert status == 404 and "absent" in words
    gateway.connect(token=secret).socket.close()


def test_a_fork_holds_its_checkpoint_from_connecting(gateway):
    with gateway.connect() as parent:
        parent.sh("touch file")
        saved, parent_id = save(parent), session_id(parent)
        child = gateway.connect(f"checkpoint={saved}")
    with child:
        wait_for(lambda: re.search(f"{parent_id}.*Session closed", gateway.log))
        assert child.sh("ls; touch more") == "file\n"
        child.call("session:reset")
        assert child.sh("ls") == "file\n"


def test_named_ones_are_listed_and_deleted(gateway, client):
    saved = client.call("session:checkpoint", name="listed")["checkpoint"]
    listed = client.call("checkpoint:list")["checkpoints"]
    assert [each["checkpoint"] for each in listed if each["name"] == "listed"] == [saved]
    with gateway.connect("checkpoint=listed") as child:
        client.call("checkpoint:delete", checkpoint="listed")
        child.call("session:reset")
        child.sh("true")
    assert refusal(gateway, "checkpoint=listed")[0] == 404


def test_hooks_run_only_when_the_resource_is_used(gateway, client):
    client.call("session:open", resource="notes", options={"prefix": "> "})
    client.call("notes:write", text="tide ", times=20_000)
    opened = client.call("hookless:count")["opened"]
    result = client.call("session:checkpoint")
    assert result["not_saved"] == [
        "notes: the ink",
        "hookless: all of its state, as it has no checkpoint hook",
    ]
    with gateway.connect(f"checkpoint={result['checkpoint']}") as child:
        assert child.call("hookless:count")["opened"] == opened
        with fork(gateway, child) as grandchild:
            assert grandchild.call("notes:read") == "> " + "tide " * 20_000
            assert grandchild.call("hookless:count")["opened"] == opened + 1
        child.call("session:close", resource="notes")
        assert child.call("notes:read") == ""


@pytest.mark.expect_traceback("a private detail")
def test_a_hook_that_fails_fails_the_checkpoint(client):
    for text, cause in ("refuse to save", "The pen is dry."), ("crash", "log has the details"):
        client.call("notes:write", text=text)
        message = client.error("session:checkpoint", name="failed").message
        assert cause in message and "session:close notes" in message
    client.call("session:close", resource="notes")
    assert save(client, name="failed")


def test_a_state_that_cannot_be_restored_is_kept_until_it_is_closed(gateway, client):
    client.call("notes:write", text="refuse to restore")
    with fork(gateway, client) as child:
        for _ in range(2):
            assert "The page is torn." in child.error("notes:read").message
        child.sh("true")
        child.call("session:close", resource="notes")
        assert child.call("notes:read") == ""


def test_an_unfinished_upload_is_named_and_left_out(gateway, client):
    client.call("file:upload", path="half", data="YWJj", size=6)
    result = client.call("session:checkpoint")
    [loss] = result["not_saved"]
    assert loss.startswith("file: the unfinished upload to ") and loss.endswith("half")
    client.call("file:upload", path="half", data="ZGVm", size=6, offset=3)
    assert client.sh("cat half") == "abcdef"
    with gateway.connect(f"checkpoint={result['checkpoint']}") as child:
        assert child.sh("ls -A") == ""


def test_the_box_s_options_come_along_unless_the_fork_chooses_its_own(gateway, client):
    options = {"env": {"A": "1", "B": "1"}, "cwd": "/tmp", "limits": {"processes": 99}}
    client.call("session:open", resource="box", options=options)
    client.sh("true")
    client.call("session:network", allow=["example.com"])
    saved = save(client)
    with gateway.connect(f"checkpoint={saved}") as child:
        assert child.sh("echo $A $B $WORKSPACE") == "1 1 /tmp\n"
        assert child.call("session:network") == {"mode": "allowlist", "allow": ["example.com"]}
    with gateway.connect() as child:
        own = {"checkpoint": saved, "env": {"B": "2"}, "network": {"mode": "none"}}
        child.start("session:open", resource="box", options=own)
        assert child.sh("echo $A $B") == "1 2\n"
        assert child.call("session:network")["mode"] == "none"
    late = client.error("session:open", resource="box", options={"checkpoint": saved})
    assert "before the session's first" in late.message


def test_a_ticket_cannot_widen_its_network_by_going_back_or_forking(gateway, client):
    with gateway.connect(token=ticket(client, forks=1)) as page:
        saved = save(page)
        page.call("session:network", mode="none")
        page.call("session:restore", checkpoint=saved)
        assert page.call("session:network")["mode"] == "none"
        with gateway.connect(token=page.call("ticket:fork", checkpoint=saved)["ticket"]) as child:
            assert child.call("session:network")["mode"] == "none"


def test_a_ticket_and_its_forks_share_a_budget(gateway, client):
    with gateway.connect(token=ticket(client)) as page:
        assert "no forks left" in page.error("ticket:fork", checkpoint=save(page)).message
        assert page.error("session:checkpoint", name="lasting").code == -32005
    patterns = ["bash:*", "session:*"]
    with gateway.connect(token=ticket(client, forks=1, tools=patterns)) as page:
        page.sh("touch file")
        saved = save(page)
        assert page.error("ticket:fork", checkpoint=save(client)).code == -32602
        with gateway.connect(token=page.call("ticket:fork", checkpoint=saved)["ticket"]) as child:
            assert child.sh("ls") == "file\n"
            assert child.error("file:read", path="file").code == -32005
            assert child.error("ticket:fork", checkpoint=saved).code == -32005
        assert page.error("ticket:fork", checkpoint=saved).code == -32005


def test_views_and_credentials_with_tools_are_refused(gateway, client):
    saved = save(client)
    calls = {
        "session:checkpoint": {},
        "session:restore": {"checkpoint": saved},
        "ticket:fork": {"checkpoint": saved},
        "checkpoint:list": {},
        "checkpoint:delete": {"checkpoint": saved},
        "workspace:list": {},
        "workspace:delete": {"name": "any"},
    }
    view = ticket(client, watch=session_id(client))
    narrow = ticket(client, inherit_owner=True, tools=["bash:*"], forks=1)
    for query in (f"checkpoint={saved}", "workspace=any"):
        assert refusal(gateway, query, token=narrow)[0] == 403
        assert refusal(gateway, query, token=view)[0] == 400
    for secret in (view, narrow, "token-for-the-shell"):
        with gateway.connect(token=secret) as limited:
            for method, params in calls.items():
                assert limited.error(method, **params).code == -32005
            for options in ({"checkpoint": saved}, {"workspace": "any"}):
                assert limited.error("session:open", resource="box", options=options).code == -32005

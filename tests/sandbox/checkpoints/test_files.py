"""What a checkpoint holds of a box's files, as layers and as archives."""

import os

import pytest

from sandbox.boxes.checkpoints.box_files import MAX_LAYERS
from sandbox.boxes.checkpoints.in_box.changes import MAX_DEPTH
from sandbox.boxes.checkpoints.in_box.links import MAX_BYTES
from tests.harness import run_gateway, wait_for
from tests.rigs import needs
from tests.sandbox.checkpoints.helpers import BASH, checkpoint, described, fork, python


@pytest.fixture(scope="module", params=["bubblewrap", "none"])
def gateway(request, tmp_path_factory):
    config = BASH | {"box": {"provider": request.param}}
    with run_gateway(tmp_path_factory.mktemp("gateway"), config) as running:
        running.has_layers = request.param == "bubblewrap"
        yield running


def size_of(client, id):
    listed = client.call("checkpoint:list")["checkpoints"]
    return next(each["size"] for each in listed if each["checkpoint"] == id)


ODD_FILES = """
    echo x > setuid; chmod 4711 setuid; mkdir -m 3777 sticky; : > empty; mkfifo fifo
    ln -s nowhere dangling; touch -h -d '1999-01-02 03:04:05.123456789' dangling sticky
    mkdir -p a/b; echo linked > a/b/one; ln a/b/one two; touch -d '1960-01-01' a/b
    echo > $'new\\nline'; echo > $'\\xff\\xfe'; echo > .wh.file; echo > ' '
    truncate -s 16M hole; echo end >> hole; truncate -s 17M hole; echo > $(printf %0255d 0)
    mkdir many; for n in $(seq 600); do echo $n > many/$n; done
    python3 -c "import socket; socket.socket(socket.AF_UNIX).bind('socket')"
    python3 -c "import os; os.setxattr('empty', 'user.note', bytes(range(256)))"
"""
LOCKED = """
    mkdir -p ~/locked/inner; echo secret > ~/locked/inner/file; echo temporary > ${TMPDIR-/tmp}/t
    chmod 0 ~/locked/inner/file ~/locked/inner; chmod 500 ~/locked
"""
UNLOCK = """
    cd ~/locked; stat -c %a . inner; chmod 700 inner; stat -c %a inner/file; chmod 400 inner/file
    cat inner/file ${TMPDIR-/tmp}/t
"""


def test_every_kind_of_file_comes_back_exactly(gateway, client):
    client.sh(ODD_FILES + LOCKED)
    before, id = described(client), checkpoint(client)
    assert size_of(client, id) < 8 * 2**20  # the holes take no room
    with fork(gateway, id) as forked:
        assert described(forked) == before == described(client)
        assert forked.sh("stat -c %h two setuid; (( $(stat -c %b hole) < 1000 ))") == "2\n1\n"
        assert forked.sh(UNLOCK) == client.sh(UNLOCK) == "500\n0\n0\nsecret\ntemporary\n"


DIG = """
import os
for _ in range({levels}):
    os.makedirs({name!r}, exist_ok=True)
    os.chdir({name!r})
print(open("bottom", "a+").tell(), file=open("bottom", "a"))
print(open("bottom").read().split())
"""


def test_paths_may_be_far_longer_than_the_kernel_takes(gateway, client):
    dig = DIG.format(levels=100, name="n" * 100)
    python(client, dig)
    with fork(gateway, checkpoint(client)) as forked:
        assert python(forked, dig) == "['0', '2']\n"


@pytest.mark.slow
def test_too_deep_a_tree_is_refused_and_the_box_goes_on(client):
    python(client, DIG.format(levels=MAX_DEPTH + 1, name="d"))
    error = client.error("session:checkpoint")
    assert error.code == -32004 and f"{MAX_DEPTH} levels" in error.message
    client.sh("rm -r d")
    assert checkpoint(client)


def test_a_checkpoint_costs_what_has_changed(client):
    client.sh("mkdir data; head -c 4M /dev/urandom > data/big; sleep 0.02")
    first = size_of(client, checkpoint(client))
    client.sh("echo small > data/small")
    assert 4 * 2**20 < first < size_of(client, checkpoint(client)) < first + 2**17


def test_deleting_many_files_leaves_a_small_box_that_can_be_saved(gateway, client):
    client.sh("touch {1..400}")
    checkpoint(client)
    client.sh("rm *")
    with fork(gateway, checkpoint(client)) as forked:
        assert forked.sh("ls") == ""


def test_a_hard_linked_file_changes_under_all_its_names(gateway, client):
    client.sh("mkdir shut; echo 1 > a; ln a b; ln a shut/c; chmod 555 shut")
    before = described(client)
    with fork(gateway, checkpoint(client)) as child:
        assert described(child) == before
        assert child.sh("echo 2 >> b; cat a; mv a d") == "1\n2\n"
        child.call("session:restore", checkpoint=checkpoint(child))
        assert child.sh("echo 3 >> shut/c; cat b; stat -c %h d") == "1\n2\n3\n3\n"
    assert client.sh("cat a") == "1\n"


def test_forks_share_a_package_manager_s_hard_links_and_keep_the_others_whole(gateway, client):
    client.sh("mkdir cache; touch cache/{0..99}; cp -al cache node_modules")
    client.sh("echo 1 > a; truncate -s 300K a; for name in {0..70}; do ln a $name; done")
    with fork(gateway, first := checkpoint(client)) as forked:
        assert forked.sh("echo 2 1<> 70; head -1 a; stat -c %h node_modules/0") == "2\n2\n"
        forked.sh("rm a {0..70}")
        assert size_of(client, checkpoint(forked)) < size_of(client, first) + 2**19


def test_hard_links_that_are_too_large_to_keep_whole_are_reported(gateway, client):
    client.sh(f"truncate -s {MAX_BYTES + 1} a; ln a b")
    losses = client.call("session:checkpoint")["not_saved"]
    assert [loss.partition(",")[0] for loss in losses] == ["hard links"] * gateway.has_layers
    client.sh("rm b")
    assert client.call("session:checkpoint")["not_saved"] == []


MAPPER = """
import mmap, os
with open("mapped", "w+b") as file:
    file.truncate(4)
    memory = mmap.mmap(file.fileno(), 4)
while True:
    with open("in", "rb") as orders:
        memory[:] = orders.read(4)
    open("out", "w").close()
"""


def test_writes_through_memory_are_seen(gateway, client):
    client.sh(f"mkfifo in out; python3 -c '{MAPPER}' &")
    for word in "once", "more":  # the second dirties a page that is dirty, which changes no date
        client.sh(f"printf {word} > in; cat out; sleep 0.02")
        with fork(gateway, checkpoint(client)) as forked:
            assert forked.sh("cat mapped") == word


COUNTER = """
import os
for count in range(10**9):
    for name in "first", "last":
        os.pwrite(file := os.open(name + "/count", os.O_WRONLY | os.O_CREAT), b"%9d" % count, 0)
        os.close(file)
"""


def test_it_is_of_one_instant_and_programs_go_on(gateway, client):
    client.sh("mkdir first last; head -c 4M /dev/zero | tee first/big > last/big")
    client.sh(f"python3 -c '{COUNTER}' & sleep 100 & kill -STOP $!")
    wait_for(lambda: client.bash("test -s last/count")["exit_code"] == 0)
    with fork(gateway, checkpoint(client)) as forked:
        first, last = map(int, forked.sh("cat first/count last/count").split())
    assert first - last in (0, 1)
    wait_for(lambda: int(client.sh("cat last/count")) > last)
    assert client.sh("cut -d' ' -f3 /proc/$!/stat; kill -9 $(jobs -p)") == "T\n"  # as it was


def test_a_shell_with_job_control_does_not_notice_the_pause(client):
    script = "set -m; sh -c 'touch started; cat fifo'; echo $? > status"
    client.sh(f'mkfifo fifo; bash -c "{script.replace("$", chr(92) + "$")}" &>/dev/null &')
    wait_for(lambda: client.bash("test -e started")["exit_code"] == 0)
    for _ in range(3):
        checkpoint(client)
    assert client.sh("test ! -e status && echo > fifo; wait; cat status") == "0\n"


def test_a_cancelled_checkpoint_leaves_the_box_running(gateway, client):
    client.sh("head -c 40M /dev/zero > big; sleep 100 &")
    id = client.start("session:checkpoint")
    client.call("call:cancel", id=id)
    wait_for(lambda: client.sh("cut -d' ' -f3 /proc/$!/stat") == "S\n")
    client.sh("truncate -s 3 big")
    with fork(gateway, checkpoint(client)) as forked:
        assert forked.sh("stat -c %s big") == "3\n"


def test_a_fork_renames_directories(gateway, client):
    if gateway.has_layers:
        needs.root("mount an overlay that renames directories")
    client.sh("mkdir -p old/inner; echo 1 > old/inner/file")
    with fork(gateway, checkpoint(client)) as forked:
        python(forked, "import os; os.rename('old', 'between')")
        checkpoint(forked)
        python(forked, "import os; os.rename('between', 'new'); os.rename('new/inner', 'old')")
        with fork(gateway, checkpoint(forked)) as second:
            assert second.sh("find * | sort") == "new\nold\nold/file\n"


def test_a_long_chain_rests_on_few_layers(gateway, client):
    count = MAX_LAYERS + 4
    for number in range(count):
        client.sh(f"mkdir {number}; echo > {number}/file; rm -f ./{number - 1}/file")
        id = checkpoint(client)
    with fork(gateway, id) as forked:
        assert described(forked) == described(client)
        if gateway.has_layers:
            mount = forked.sh("grep -m1 ' / / .* overlay ' /proc/self/mountinfo")
            assert 1 < mount.partition("lowerdir=")[2].split(",")[0].count(":") <= MAX_LAYERS


def test_mounts_are_left_out(tmp_path):
    (shared := tmp_path / "shared").mkdir(0o777)
    os.chmod(shared, 0o777)
    mount = {"source": str(shared), "target": "/workspace/shared", "writable": True}
    config = BASH | {"box": {"mounts": [mount]}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        client.sh("echo before > shared/file; echo own > file")
        id = checkpoint(client)
        client.sh("echo after > shared/file; rm file")
        client.call("session:restore", checkpoint=id)
        assert client.sh("cat shared/file file") == "after\nown\n"

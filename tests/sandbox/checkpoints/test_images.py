"""Checkpoints and workspaces of boxes from images, and exporting them."""

import tarfile

import pytest

from tests.harness import run_gateway, towline, wait_for
from tests.rigs import images, needs
from tests.sandbox.checkpoints.helpers import BASH, checkpoint, fork

CHANGES = """
    mkdir /srv; echo mine > /srv/file; chown 1234:77 /srv/file; chmod 2750 /srv/file
    ln /srv/file /srv/link; rm /bin/yes; mv /home/app /home/moved; echo root > /root/secret
"""
LOOK = "stat -c '%u:%g %a %h' /srv/file; cat /root/secret; ls /home/moved /bin/ye* 2>&1; echo $SAID"
SEEN = "1234:77 2750 2\nroot\nls: /bin/ye*: No such file or directory\n/home/moved:\nhello\n"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    needs.root("give an image more users than one")
    with run_gateway(tmp_path_factory.mktemp("gateway"), BASH) as running:
        yield running


def command(gateway, *words):
    done = towline(gateway.directory, *words)
    assert done.returncode == 0, done.stderr


def add_image(gateway, name, said):
    layout = gateway.directory / f"{name}-{said}"
    images.write_layout(layout, [images.busybox_layer()], Env=[f"SAID={said}"])
    with tarfile.open(f"{layout}.tar", "w") as tar:
        tar.add(layout, ".")
    command(gateway, "image", "import", f"{layout}.tar", name)


def test_stored_files_keep_their_image_and_can_be_exported(gateway):
    add_image(gateway, "base", "hello")
    with gateway.connect("image=base&workspace=w") as client:
        client.sh(CHANGES)
        checkpoint(client, name="prepared")

    def refusal():
        return towline(gateway.directory, "image", "remove", "base").stderr

    wait_for(lambda: "the checkpoint prepared" in (why := refusal()) or "the workspace w" in why)

    add_image(gateway, "base", "goodbye")  # the name moves on
    with fork(gateway, "prepared") as forked, gateway.connect("workspace=w") as kept:
        assert forked.sh(LOOK) == kept.sh(LOOK) == SEEN
    with gateway.connect("checkpoint=prepared&image=other") as client:
        assert "saved with the image 'base'" in client.error("bash:run", command="true").message

    command(gateway, "export", "prepared", "prepared.tar")
    command(gateway, "image", "import", "prepared.tar", "exported")
    with gateway.connect("image=exported") as client:
        assert client.sh(LOOK) == SEEN


def test_export_names_what_is_missing(gateway):
    done = towline(gateway.directory, "export", "nothing", "nothing.tar")
    assert done.returncode == 1 and "There is no checkpoint 'nothing'" in done.stderr
    assert not list(gateway.directory.glob("*nothing.tar*"))

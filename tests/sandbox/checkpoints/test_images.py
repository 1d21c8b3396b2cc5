"""Checkpoints and workspaces of boxes from images, and exporting them."""

import tarfile

import pytest

from tests.harness import wait_for
from tests.rigs import images, needs
from tests.sandbox.checkpoints.helpers import fork, stored_items
from tests.sandbox.images.hosts import ORDINARY, ROOT, open_host

CHANGES = """
    mkdir /srv; echo mine > /srv/file; chown 1234:77 /srv/file; chmod 2750 /srv/file
    ln /srv/file /srv/link; rm /bin/yes; mv /home/app /home/moved; echo root > /root/secret
"""
LOOK = "stat -c '%u:%g %a %h' /srv/file; cat /root/secret; ls /home/moved /bin/ye* 2>&1; echo $SAID"
SEEN = "1234:77 2750 2\nroot\nls: /bin/ye*: No such file or directory\n/home/moved:\nhello\n"


def add_image(host, name, said):
    layout = host.directory / f"{name}-{said}"
    images.write_layout(layout, [images.busybox_layer()], Env=[f"SAID={said}"])
    with tarfile.open(f"{layout}.tar", "w") as tar:
        tar.add(layout, ".")
    host.image("import", f"{layout}.tar", name)


@pytest.mark.parametrize("user", [ROOT, pytest.param(ORDINARY, marks=pytest.mark.slow)])
def test_stored_files_keep_their_image_and_can_be_exported(user):
    needs.root("give an image more users than one")
    with open_host(user) as host, host.serving() as gateway:
        add_image(host, "base", "hello")
        with gateway.connect("image=base&workspace=w") as client:
            client.sh(CHANGES)
            assert client.call("session:checkpoint", name="prepared")["not_saved"] == []
            client.sh("echo 127.0.0.1 db >> /etc/hosts")
            assert client.call("session:checkpoint")["not_saved"] == ["the changes to /etc/hosts"]
        wait_for(lambda: "in use by the " in host.image("remove", "base", code=1))

        add_image(host, "base", "goodbye")  # the name moves on
        with fork(gateway, "prepared") as forked, gateway.connect("workspace=w") as kept:
            assert forked.sh(LOOK) == kept.sh(LOOK) == SEEN
        with gateway.connect("checkpoint=prepared&image=other") as client:
            assert "saved with the image 'base'" in client.error("bash:run", command="true").message

        assert "There is no checkpoint 'nothing'" in host.run("export", "nothing", "a.tar", code=1)
        host.run("export", "prepared", "prepared.tar")
        host.image("import", "prepared.tar", "exported")
        with gateway.connect("image=exported") as client:
            assert client.sh(LOOK) == SEEN

            client.call("checkpoint:delete", checkpoint="prepared")
            client.call("workspace:delete", name="w")
            wait_for(lambda: not stored_items(host.directory))  # the files of all its users

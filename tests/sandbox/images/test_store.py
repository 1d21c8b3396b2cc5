"""`towline image`, against a real registry, and with layers that mean harm."""

import gzip
import json
import os
import random
import shutil
import stat
import tarfile
from pathlib import Path

import psutil
import pytest

from sandbox.boxes.images.builder import base_images
from tests.harness import alive, wait_for
from tests.rigs import needs, rootfs
from tests.rigs.images import PASSWORD, digest, entry, layer, write_layout
from tests.sandbox.images.hosts import ORDINARY, ROOT, Host, open_host
from tests.sandbox.limits.hosts import small_disk

MB = 2**20


@pytest.fixture
def host(tmp_path, registry):
    return Host(tmp_path, **registry.settings)


def settings_of(host):
    return host.config["box"]["providers"]["bubblewrap"]


def assert_empty(host):
    assert [host.stored(part) for part in ("names", "configs", "layers", "drafts")] == [[]] * 4


def test_images_share_layers_which_are_fetched_once_and_go_with_the_last(host, registry):
    base = layer(entry("base", b"shared"))
    one, two = (registry.push(f"share:{n}", [base, layer(entry(n))]) for n in ("one", "two"))
    before = registry.log
    assert "layer 2 of 2" in host.image("pull", one, two)
    blob = digest(gzip.compress(base, 1, mtime=0))
    assert registry.log.removeprefix(before).count(f'"GET /v2/share/blobs/{blob}') == 1
    assert len(host.stored("layers")) == 3
    assert [line.split()[0] for line in host.image("list").splitlines()] == ["NAME", one, two]
    assert stat.S_IMODE((host.storage / "images").stat().st_mode) == 0o700

    host.image("remove", one)
    assert len(host.stored("layers")) == 2
    assert "no image named" in host.image("remove", two, one, code=1)
    assert_empty(host)


def test_a_wrong_login_is_named_but_not_shown(host, registry):
    name = registry.push("private", [layer(entry("a"))])
    settings_of(host)["registries"][registry.address]["password"] = f"{PASSWORD}-not"
    output = host.image("pull", name, code=1)
    assert "authentication required" in output and PASSWORD not in output


def test_a_layer_that_is_not_what_its_image_says_is_refused(host, registry):
    lying = registry.push("lying", [layer(entry("a", b"lie"))], diff_ids=[digest(b"another")])
    assert "does not match its digest" in host.image("pull", lying, code=1)

    content = layer(entry("a", b"damaged in the registry"))
    damaged = registry.push("damaged", [content])
    blob = digest(gzip.compress(content, 1, mtime=0)).removeprefix("sha256:")
    (file,) = registry.directory.glob(f"data/**/{blob}/data")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert "igest did not match" in host.image("pull", damaged, code=1)
    assert_empty(host)


def test_no_layer_reaches_outside_its_folder_or_makes_a_device(host, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    inside = str(outside).lstrip("/")
    marks = {"SCHILY.xattr.trusted.overlay.redirect": "/x", "SCHILY.xattr.user.overlay.opaque": "y"}
    hostile = layer(
        entry(f"{'../' * 20}{inside}/by-dots"),
        entry(f"{outside}/by-root"),
        entry("way", kind="symlink", linkname=str(outside)),
        entry("way/by-link"),
        entry("way/.wh.kept"),
        entry("up", kind="symlink", linkname="../../.."),
        entry("up/by-relative-link"),
        entry("null", kind="device", devmajor=1, devminor=3),
        entry("marked", kind="directory", pax_headers=marks | {"SCHILY.xattr.user.a": "b"}),
        entry("far", mode=0o4755, uid=2**31),
    )
    host.add("hostile", hostile)
    (files,) = host.storage.glob("images/layers/*/files")
    assert sorted(os.listdir(files / inside)) == ["by-dots", "by-link", "by-root", "kept"]
    assert (files / "by-relative-link").exists() and not (files / "null").exists()
    assert os.listxattr(files / "marked") == ["user.a"]
    far = (files / "far").stat()
    assert (far.st_uid, stat.S_IMODE(far.st_mode)) == (2_000_065_534, 0o755)

    for member in entry("a", kind="link", linkname=str(outside / "kept")), entry("a/.wh..."):
        (tmp_path / "bad.tar").write_bytes(layer(member))
        assert "can't be unpacked" in host.image("import", "bad.tar", "bad", code=1)
    assert os.listdir(outside) == ["kept"] and (outside / "kept").stat().st_nlink == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(layer(entry("zeros", bytes(3 * MB)))), "max_image_mb"),
        (gzip.compress(layer(*(entry(f"{n}/a") for n in range(400)))), "max_image_mb"),
        (layer(entry("cut", bytes(100_000)))[:50_000], "unexpected end of data"),
        (layer(entry("a"), entry("b", b"lost")).replace(b"b\0\0", b"c\0\0"), "damaged"),
    ],
    ids=["a bomb", "many files", "cut short", "a damaged header"],
)
def test_a_bad_archive_is_refused_and_leaves_nothing(host, tmp_path, content, cause):
    settings_of(host)["max_image_mb"] = 2
    (tmp_path / "bad.tar").write_bytes(content)
    assert cause in host.image("import", "bad.tar", "bad", code=1)
    assert_empty(host)


def test_an_image_leaves_the_disk_its_reserve(host, tmp_path):
    (tmp_path / "big.tar").write_bytes(gzip.compress(layer(entry("zeros", bytes(90 * MB))), 1))
    host.command = small_disk(host.command, tmp_path / "data", 100)
    assert "storage.reserve_mb" in host.image("import", "big.tar", "big", code=1)


@pytest.mark.slow
def test_a_killed_pull_leaves_no_image_and_the_next_one_clears_up(host, registry):
    name = registry.push("many", [layer(*(entry(f"d/{n}") for n in range(3000)))])
    with host.start("image", "pull", name) as process:
        wait_for(lambda: list(host.storage.glob("images/drafts/*/layer-1/files")))
        children = psutil.Process(process.pid).children()
        process.kill()
    wait_for(lambda: not alive(children))
    assert host.stored("names") == host.stored("layers") == []
    host.add("other", layer(entry("a")))
    assert (len(host.stored("configs")), host.stored("drafts")) == (1, [])


@pytest.mark.slow
def test_archives_of_docker_and_oci_are_told_from_a_root_filesystem(host, tmp_path):
    layers = [layer(entry("a")), layer(entry("b"))]
    layout = write_layout(tmp_path / "layout", layers, Env=["A=1"])
    shutil.make_archive(tmp_path / "oci", "gztar", layout)
    rootfs.run("skopeo", "copy", f"oci:{layout}", f"docker-archive:{tmp_path}/docker.tar:a:b")
    (tmp_path / "docker.tar").rename(tmp_path / "task:1.tar")
    for number, file in enumerate(["oci.tar.gz", "task:1.tar"]):
        image_id = host.image("import", file, f"task:{number}").split()[-1]
        config = host.storage / f"images/configs/{image_id.removeprefix('sha256:')}.json"
        assert json.loads(config.read_text())["config"]["Env"] == ["A=1"]
    assert host.stored("layers") == sorted(digest(each)[7:] for each in layers)


@pytest.mark.slow
def test_layers_may_be_compressed_with_zstd(host, registry):
    needs.program("zstd", "zstd")
    content = layer(entry("zstd"))
    name = registry.push("zstd", [content], "--dest-compress-format=zstd")
    host.image("pull", name)
    assert host.stored("layers") == [digest(content)[7:]]


def test_what_sessions_pull_is_a_cache_that_spares_what_is_in_use(host, registry):
    settings_of(host).update(images=[f"{registry.address}/cache:*"], image_cache_mb=3)
    sizes = {"a": 2, "b": 2, "c": 2, "huge": 4}
    names = {
        tag: registry.push(f"cache:{tag}", [layer(entry(tag, random.randbytes(size * MB)))])
        for tag, size in sizes.items()
    }
    host.add("operators", layer(entry("kept", bytes(5 * MB))))
    with host.serving() as gateway:
        with gateway.connect(f"image={names['a']}") as a:
            a.finish(call := a.start("bash:run", command="test -e /a"))
            assert a.events(call)[0]["data"] == {"message": f"Fetching {names['a']}"}
            with gateway.connect(f"image={names['b']}") as b:
                b.sh("test -e /b")
                with gateway.connect(f"image={names['c']}") as c:
                    assert "all are in use" in c.error("bash:run", command="true").message
                assert "in use by a running box" in host.image("remove", names["a"], code=1)
        wait_for(lambda: not gateway.named("towline-monitor"))
        with gateway.connect(f"image={names['huge']}") as client:
            assert "image_cache_mb" in client.error("bash:run", command="true").message
        with gateway.connect(f"image={names['c']}") as client:
            client.sh("test -e /c")
        with gateway.connect(f"image={registry.address}/other") as client:
            refusal = client.error("bash:run", command="true").message
        assert "operators:latest" in refusal and names["c"] not in refusal
        assert PASSWORD not in gateway.log
    listed = [line.split()[0] for line in host.image("list").splitlines()[1:]]
    assert listed == [names["c"], "operators:latest"]


def test_one_owners_pulls_neither_evict_nor_shut_out_anothers(host, registry):
    settings_of(host).update(images=[f"{registry.address}/shares:*"], image_cache_mb=3)
    small, later, *large = (
        registry.push(f"shares:{n}", [layer(entry("a", random.randbytes(size)))])
        for n, size in enumerate([1000, 1000, 2 * MB, 2 * MB, 2 * MB])
    )
    with host.serving() as gateway, gateway.connect() as admin:

        def connect(owner, image):
            ticket = admin.call("ticket:create", owner=owner)["ticket"]
            return gateway.connect(f"image={image}", token=ticket)

        with connect("modest", small) as client:
            client.sh("test -e /a")
        wait_for(lambda: not gateway.named("towline-monitor"))
        with connect("greedy", large[0]) as one, connect("greedy", large[1]) as two:
            assert one.sh("test -e /a") == two.sh("test -e /a") == ""
            with connect("greedy", large[2]) as client:
                assert "all are in use" in client.error("bash:run", command="true").message
            with connect("modest", later) as client:
                client.sh("test -e /a")
    assert small in host.image("list")


def test_a_store_of_format_1_opens_and_one_for_other_ids_says_so(host):
    with tarfile.open(Path(__file__).with_name("format_1.tar.gz")) as tar:
        tar.extractall(host.storage, numeric_owner=True, filter="fully_trusted")
    with host.serving() as gateway, gateway.connect("image=fixture:1") as client:
        script = 'echo "$GREETING $(<note) $PWD"; [[ -O note && ! -e /gone && -e /kept ]]'
        assert client.sh(script) == "hello from format 1 /app\n"

    settings_of(host)["first_id"] = 1_900_000_000
    (host.directory / "root.tar").write_bytes(layer(entry("a")))
    assert "stored for other ids" in host.image("import", "root.tar", "a", code=1)
    host.image("remove", "fixture:1")
    host.image("import", "root.tar", "a")


@pytest.mark.slow
@pytest.mark.parametrize("user", [ROOT, ORDINARY])
def test_a_dockerfile_is_built_on_a_stored_image(user, busybox):
    needs.program("buildah", "buildah")
    with open_host(user) as host:
        host.add("base", busybox)
        (host.directory / "task").mkdir()
        (host.directory / "task/note").write_text("copied\n")
        (host.directory / "task/Dockerfile").write_text(
            "FROM base\nARG WORD\nENV WORD=$WORD\nWORKDIR /task\nCOPY note .\n"
            "RUN rm /bin/vi && chown -R app /task\nUSER app\n"
        )
        host.image("build", "task", "task:1", "--build-arg", "WORD=given")
        with host.serving() as gateway, gateway.connect("image=task:1") as client:
            output = client.sh("cat note; echo $WORD; whoami; stat -c %U note; ! test -e /bin/vi")
        assert output == "copied\ngiven\napp\napp\n"
        assert len(host.stored("layers")) == 2  # the base's is shared
        (host.directory / "task/Dockerfile").write_text("FROM base\nRUN echo why; false\n")
        assert "why\n" in host.image("build", "task", "task:2", code=1)
        assert (len(host.stored("names")), host.stored("drafts")) == (2, [])


def test_the_bases_of_a_dockerfile_are_told_from_its_stages():
    lines = ["from --platform=linux/amd64 golang:1 as Build", "FROM build", "FROM scratch AS a"]
    lines += ["FROM ${BASE}", "RUN python3 <<END", "from os import path", "END", "FROM debian"]
    assert base_images("\r\n".join(lines)) == ["golang:1", "debian"]

"""Dockerfiles that a client builds in a box, and the files that the adapters move."""

import asyncio
import errno
import shutil

import pytest

from gateway.client import connect
from gateway.client.adapters import box
from gateway.client.adapters.dockerfile import BuildFailed, build
from gateway.client.adapters.dockerfile.context import Context
from gateway.client.adapters.dockerfile.syntax import expand, last_command, parse
from tests.rigs import images
from tests.sandbox.images.hosts import Host

EVERYTHING = r"""
# syntax=docker/dockerfile:1
ARG BASE=busybox
FROM ${BASE} AS tools
RUN mkdir -p /made/sub && echo built > /made/sub/file && ln -s /bin/sh /made/link \
    # a comment may come between continued lines
    && chown app /made/sub/file && chmod 750 /made/sub/file

FROM never-built AS unused

FROM $BASE AS base
ARG COLOUR=blue
ENV GREETING="hello $COLOUR" PATH=/opt/bin:$PATH
ENV OLD_FORM two  words
COPY data data
COPY --chmod=755 tool /opt/bin/

FROM base
COPY --from=tools /made /made
COPY --from=0 /made/sub/file /renamed
COPY --from=carrier /cargo /bin/
ADD bundle.tar /unpacked
RUN --mount=type=cache,target=/cache ln -s /opt /linked
COPY tree/ /
COPY --chown=app ["*.txt", "/owned/"]
COPY <<EOF /note
$GREETING \$HOME
EOF
RUN <<EOF
#!/bin/sh
echo script > /script
EOF
RUN cat <<-'END' > /literal
	$GREETING
	END
USER app
WORKDIR /new/deep
WORKDIR /home/app
WORKDIR work
RUN ["sh", "-c", "echo $(whoami) $COLOUR > who"]
CMD ["ignored"]
"""
SHOWN = {
    "pwd; whoami; cat who": "/home/app/work\napp\napp blue\n",
    'echo "$GREETING|$OLD_FORM|$COLOUR"': "hello blue|two  words|\n",
    "cargo; tool; ls /data": "cargo\ntool\nkept.log\none\n",
    "stat -c '%U %a' /made/sub/file /renamed; readlink /made/link": "app 750\nroot 750\n/bin/sh\n",
    "cat /unpacked/inside /note /script /literal": "tarhello blue $HOME\nscript\n$GREETING\n",
    "stat -c %U /owned /owned/* /new /new/deep": "app\n" * 5,
    "readlink /linked; cat /opt/through": "/opt\nlink",
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, site):
    network = {"mode": "allowlist", "allow": [site]}
    host = Host(tmp_path_factory.mktemp("gateway"), box={"network": network})
    host.add("carrier", images.layer(images.entry("cargo", b"#!/bin/sh\necho cargo", mode=0o755)))
    host.add("busybox", images.busybox_layer())
    layout = images.write_layout(host.directory / "layout", [images.busybox_layer()], User="app")
    host.image("import", shutil.make_archive(layout, "tar", layout), "unprivileged")
    with host.serving() as gateway:
        gateway.host = host
        yield gateway


@pytest.fixture
def url(gateway):
    return f"{gateway.url}/?token={gateway.token}"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / "Dockerfile"


async def output(url, checkpoint, *commands):
    async with connect(url, checkpoint=checkpoint) as session:
        return [box.text((await session.exec(command)).stdout) for command in commands]


async def test_every_instruction_in_a_file_saved_on_windows(url, tmp_path):
    files = {
        "Dockerfile": "\ufeff" + EVERYTHING.replace("\n", "\r\n"),
        ".dockerignore": "**/*.log\r\n!data/kept.log\r\ndata/private\r\n",
        "tool": "#!/bin/sh\necho tool",
        "tree/linked/through": "link",
        "bundle.tar": images.layer(images.entry("inside", b"tar")),
    }
    empty = "a.txt", "b c.txt", "data/one", "data/x.log", "data/kept.log", "data/private/key"
    name = await build(write(tmp_path, files | dict.fromkeys(empty, "")), url=url)
    assert await output(url, name, *SHOWN) == list(SHOWN.values())


async def test_a_new_workdir_belongs_to_the_base_images_user(url, tmp_path):
    source = "FROM unprivileged\nWORKDIR /task\nRUN touch made"
    name = await build(write(tmp_path, {"Dockerfile": source}), url=url)
    assert await output(url, name, "stat -c %U:%G . made") == ["app:app\napp:app\n"]


async def test_a_build_is_kept_until_what_it_copies_changes(url, tmp_path):
    source = "FROM busybox\nCOPY used /\nRUN cat /proc/sys/kernel/random/uuid > /id"
    file = write(tmp_path, {"Dockerfile": source, "used": "1"})

    async def identity(**options):
        return (await output(url, await build(file, url=url, **options), "cat /id"))[0]

    [first] = set(await asyncio.gather(identity(), identity()))
    write(tmp_path, {"logs/unused": "1"})
    assert await identity() == first
    write(tmp_path, {"used": "2"})
    assert first != (second := await identity()) != ""
    [forced] = set(await asyncio.gather(identity(force=True), identity(force=True)))
    assert forced != second


async def test_a_build_is_made_anew_when_the_name_of_an_image_moves(gateway, url, tmp_path):
    source = "FROM busybox AS first\nCOPY --from=moving /version /\nFROM first"
    for version in "1", "2":
        gateway.host.add("moving", images.layer(images.entry("version", version.encode())))
        name = await build(write(tmp_path, {"Dockerfile": source}), url=url)
        assert await output(url, name, "cat /version") == [version]


async def test_a_build_belongs_to_its_owner_and_has_the_boxs_network(gateway, url, site, tmp_path):
    step = f"RUN wget -O /got http://{site}/ && ! wget http://host.internal:{gateway.port}/ 2>/why"
    name = await build(write(tmp_path, {"Dockerfile": f"FROM busybox\n{step}"}), url=url)
    got, why = await output(url, name, "cat /got", "cat /why")
    assert got == "online" and "is blocked" in why
    async with connect(url) as session:
        ticket = (await session.call("ticket:create", owner="other"))["ticket"]
    with pytest.raises(ConnectionError, match="no checkpoint"):
        await connect(gateway.url, ticket, checkpoint=name)


@pytest.mark.parametrize(
    ("lines", "error", "words"),
    [
        ("RUN echo oh >&2; exit 3", BuildFailed, r"Line 2 .* exit code 3:\noh"),
        ("USER nobody-such\nRUN true", BuildFailed, "Line 3 .* no user named"),
        ("FROM absent", BuildFailed, "no image 'absent'"),
        ("COPY absent /", BuildFailed, "There is no absent"),
        ("COPY ../outside /", BuildFailed, r"There is no \.\./outside"),
        ("COPY escape /", BuildFailed, "leads out of the build's context"),
        ("COPY one", BuildFailed, "lacks an argument"),
        ("RUN <<EOF\ntrue", BuildFailed, "no closing EOF"),
        ("ENV A=1 B", BuildFailed, "NAME=value"),
        ('ENTRYPOINT ["serve"]', box.Unsupported, "ENTRYPOINT"),
        ("RUN --mount=type=secret,id=a true", box.Unsupported, "--mount=type=secret"),
        ("ADD https://example.org/a /", box.Unsupported, "only local files"),
        ("ONBUILD RUN true", box.Unsupported, "ONBUILD"),
        ("FROM scratch", box.Unsupported, "scratch"),
    ],
)
async def test_a_failure_names_its_cause(url, tmp_path, lines, error, words):
    write(tmp_path, {"outside": "", "context/Dockerfile": f"FROM busybox\n{lines}"})
    (tmp_path / "context/escape").symlink_to(tmp_path / "outside")
    for _ in range(2):  # nothing was kept
        with pytest.raises(error, match=words):
            await build(tmp_path / "context/Dockerfile", url=url)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("$A/${A}b$UNSET", "1/1b"),
        (r"""'$A'"$A \$A \n"\ x""", r"$A1 $A \n x"),
        ("${EMPTY:-a}${EMPTY-b}${UNSET-c}${A:+d}${EMPTY:+e}${UNSET:-${A}}", "acd1"),
        ("$(id);$", "$(id);$"),
    ],
)
def test_words(word, value):
    [step] = parse(f"ENV {word} next")
    assert [expand(each, {"A": "1", "EMPTY": ""}) for each in step.words] == [value, "next"]


def test_an_ignored_folder_is_not_found(tmp_path):
    write(tmp_path, {".dockerignore": "*\n!src", "src/a": "", "secret/a": ""})
    assert Context(tmp_path, tmp_path / "Dockerfile").find("*") == [tmp_path / "src"]


def test_a_source_can_leave_characters_out(tmp_path):
    write(tmp_path, {"answers": "", "task": ""})
    assert Context(tmp_path, tmp_path / "Dockerfile").find("[^a]*") == [tmp_path / "task"]


def test_the_command_is_the_last_stages_last():
    assert last_command("FROM a\nCMD one\nCMD two").text == "two"
    assert last_command("FROM a\nCMD one\nFROM b") is None
    assert last_command("FROM a\nCMD one\nCMD []") is None


async def test_files_move_as_any_user_and_fail_as_python_does(url):
    async with connect(url, image="busybox", user="app") as session:
        await box.write_file(session, "/root/a b/-c", b"\xff\0", user="root", mode=0o640)
        assert await box.read_file(session, "/root/a b/-c", user="root", limit=2) == b"\xff\0"
        await box.unpack(session, await box.pack(session, "/root"), "/copy", keep_owners=True)
        assert await box.script(session, 'stat -c %a "$1"', "/copy/a b/-c", user="0") == b"640\n"
        await session.exec("mkfifo pipe")
        for code, failing in [
            (errno.EACCES, box.read_file(session, "/root/a b/-c")),
            (errno.EACCES, box.write_file(session, "/etc/passwd", b"")),
            (errno.ENOENT, box.read_file(session, "absent")),
            (errno.ENOENT, box.pack(session, "/absent")),
            (errno.EISDIR, box.read_file(session, "/etc")),
            (errno.EFBIG, box.read_file(session, "/etc/passwd", limit=2)),
            (errno.EIO, box.read_file(session, "pipe")),
            (errno.EIO, box.write_file(session, "pipe", b"")),
        ]:
            with pytest.raises(OSError) as raised:
                await failing
            assert raised.value.errno == code, raised.value
        with pytest.raises(box.UserRefused):
            await box.run(session, ["true"], user="absent")
        assert b"cwd" in (await box.run(session, ["true"], cwd="/absent")).stderr
    async with connect(url) as session:
        with pytest.raises(box.UserRefused):
            await box.run(session, ["true"], user="root")

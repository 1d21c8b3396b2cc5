"""Describing a tree of files, and changing it at random. This runs in boxes and on the host."""

import hashlib
import os
import random
import shutil
import stat

NAMES = ["a", "b", "c", "d", " é\n", "\udcff", ".wh.a"]


def walk(root):
    """The relative paths of all that is below a directory, in a fixed order."""
    found = [""]
    for path in found:
        full = os.path.join(root, path)
        if stat.S_ISDIR(os.lstat(full).st_mode):
            found += [os.path.join(path, name) for name in sorted(os.listdir(full))]
    return found[1:]


def describe(root):
    """By path: what a copy must have too, then its owner and date, which only a checkpoint has."""
    description, first_names = {}, {}
    for path in walk(root):
        full = os.path.join(root, path)
        status, content = os.lstat(full), None
        if stat.S_ISREG(status.st_mode):
            with open(full, "rb") as file:
                digest = hashlib.md5(file.read()).hexdigest()
            content = [digest, first_names.setdefault(status.st_ino, path)]
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(full)
        names = os.listxattr(full, follow_symlinks=False)
        attributes = {n: os.getxattr(full, n).hex() for n in names if n.startswith("user.")}
        description[path] = [
            [oct(status.st_mode), content, attributes],
            [status.st_uid, status.st_gid, status.st_mtime_ns],
        ]
    return description


def change(root, seed, renames):
    """Make a few changes, which depend on nothing but the seed and the names in the tree."""
    os.umask(0o022)
    root, chance = os.path.abspath(root), random.Random(seed)
    for _ in range(chance.randint(1, 8)):
        _change_once(root, chance, renames)


def _change_once(root, chance, renames):
    paths = [os.path.join(root, path) for path in walk(root)]
    directories = [path for path in paths if stat.S_ISDIR(os.lstat(path).st_mode)]
    files = [p for p in paths if stat.S_ISREG(os.lstat(p).st_mode)]

    def place(name=None):
        return os.path.join(chance.choice([root, *directories]), name or chance.choice(NAMES))

    def cleared(path):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
        return path

    def write(path, mode, offset=0):
        with open(path, mode) as file:
            file.seek(offset)
            file.write(b"%20d" % chance.getrandbits(60))

    kind = chance.choice(["file", "directory", "rename"] * 3 + ["edit", "other", "remove"] * 2)
    if kind == "file":
        write(cleared(place()), "wb", chance.choice([0, 0, 5000, 300_000]))
    elif kind == "directory":
        os.mkdir(path := cleared(place()))
        write(f"{path}/{chance.choice(NAMES[:4])}", "wb")
    elif kind == "rename" and (sources := files + directories * 2 * renames):
        source, target = chance.choice(sources), place(chance.choice(NAMES[:4]))
        if os.path.commonpath([source, target]) not in (source, target):
            os.rename(source, cleared(target))
    elif kind == "remove" and paths:
        cleared(chance.choice(paths))
    elif kind == "edit" and files:
        path = chance.choice(files)
        before = os.stat(path)
        write(path, "r+b")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # so only its ctime tells
    elif kind == "other":
        other = chance.choice(["symlink", "fifo", "link", "chmod", "attribute"])
        if other == "symlink":
            os.symlink(chance.choice(["/etc/passwd", "..", "nowhere"]), cleared(place()))
        elif other == "fifo":
            os.mkfifo(cleared(place()))
        elif other == "link":
            first, second = (place(f"linked{chance.getrandbits(40)}") for _ in range(2))
            write(first, "wb")
            os.link(first, second)
        elif (targets := files + directories) and other == "chmod":
            os.chmod(chance.choice(targets), 0o700 | chance.getrandbits(6))
        elif targets:
            os.setxattr(chance.choice(targets), "user.note", b"\xff%d" % chance.getrandbits(8))

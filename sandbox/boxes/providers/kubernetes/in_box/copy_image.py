"""Fills the box's volume with what its image has in each directory that the volume will hide."""

import os
import shutil
import sys


def main(volume: str, *directories: str) -> None:
    for directory in directories:
        # Made here and not by the kubelet, so that they are the box's own: git insists on that.
        copy = os.path.join(volume, os.path.basename(directory))
        os.makedirs(copy, exist_ok=True)
        try:
            if os.path.isdir(directory):
                shutil.copytree(directory, copy, symlinks=True, dirs_exist_ok=True)
        except OSError as error:
            sys.exit(f"The box's user can't copy the image's {directory}: {str(error)[:500]}")


if __name__ == "__main__":
    main(*sys.argv[1:])

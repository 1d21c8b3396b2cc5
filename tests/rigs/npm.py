"""npm packages for tests, installed once for each machine, outside the repository."""

import shutil

from tests.rigs import needs, rootfs


def install(*packages):
    """Return a folder whose node_modules has these `name@version` packages."""

    def build(folder):
        npm = needs.program("npm", "npm")
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        rootfs.run(npm, "install", "--ignore-scripts", "--no-audit", "--prefix", draft, *packages)
        draft.rename(folder)

    return rootfs.cached("npm", packages, build)

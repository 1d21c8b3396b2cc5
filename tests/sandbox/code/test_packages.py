import base64
import io
import zipfile

import pytest

from tests.rigs import needs


@pytest.fixture
def client(client):
    if client.bash("python3 -c 'import pip'")["exit_code"]:
        needs.lacking("install the Debian package python3-pip")
    return client


def install(client, name, files):
    wheel, info = io.BytesIO(), f"{name}-1.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in {
            **files,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }.items():
            archive.writestr(path, content)
    path = f"/tmp/{name}-1-py3-none-any.whl"
    client.sh(
        f"base64 -d > {path}; python3 -m pip install --no-index {path}",
        stdin=base64.b64encode(wheel.getvalue()).decode(),
    )


def test_what_the_shell_installs_later_can_be_imported(cells):
    cells.client.sh("[ ! -e ~/.local/lib ]; mkdir src; echo 'n = 2' > src/editable.py")
    assert cells.run("import late")["error"]["name"] == "ModuleNotFoundError"
    install(cells.client, "late", {"late.py": "n = 1", "late.pth": "/workspace/src\n"})
    assert cells.value("import late, editable; late.n, editable.n") == "(1, 2)"


def test_a_reset_moves_to_the_shells_virtual_environment(cells):
    cells.run("1")
    cells.client.sh("python3 -m venv --without-pip env && . env/bin/activate")
    cells.client.call("code:reset")
    assert cells.value("import sys; sys.prefix") == "'/workspace/env'"

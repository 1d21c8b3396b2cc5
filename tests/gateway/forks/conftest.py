import pytest

from tests.gateway.forks.helpers import SECRET

PLUGIN = "tests.gateway.forks.plugin"


@pytest.fixture(scope="module")
def config():
    tokens = {
        "shell": {"token": "token-for-the-shell", "tools": ["bash:*"]},
        "single": {"token": "token-for-one-session", "max_sessions": 1},
    }
    return {
        "server": {"tokens": tokens},
        "box": {"env": {"API_KEY": SECRET, "REGION": "north", "ZONE": "a"}},
        "resources": {
            "bash": {},
            "file": {},
            "code": {},
            "notes": {"backend_class": f"{PLUGIN}.Notes"},
            "hookless": {"backend_class": f"{PLUGIN}.Hookless"},
        },
    }

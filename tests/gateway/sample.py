"""Running a gateway with `sample_plugin`."""

from contextlib import contextmanager

from tests.harness import run_gateway

PLUGIN = "tests.gateway.sample_plugin"
API_KEY = "key-of-the-forecast"


def sample_config(pause=0, box=None, **server):
    return {
        "server": server,
        "box": box or {},
        "plugins": [PLUGIN],
        "resources": {
            "bash": {},
            "counter": {"backend_class": f"{PLUGIN}.Counter", "config": {"pause": pause}},
            "second": {"backend_class": f"{PLUGIN}.Second", "config": {"pause": pause}},
            "broken": {"backend_class": f"{PLUGIN}.Broken"},
        },
        "apis": {
            "forecast": {"api_key": API_KEY, "units": "C"},
            "keyed": {"api_key": "${VARIABLE_NOBODY_SETS}"},
        },
    }


def sample_gateway(directory, **server):
    return run_gateway(directory, sample_config(**server))


def journal(gateway, session=None):
    """What the hooks noted, without the ids if one session is asked for."""
    path = gateway.directory / "journal"
    lines = path.read_text().splitlines() if path.exists() else []
    return [x.removesuffix(f" {session}") for x in lines if not session or x.endswith(session)]


@contextmanager
def gate(directory, name):
    """Hold a hook up until the block ends."""
    path = directory / f"gate-{name}"
    path.touch()
    try:
        yield
    finally:
        path.unlink()


def session_id(client):
    return client.call("session:info")["id"]

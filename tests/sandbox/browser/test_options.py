"""The options that browser:configure changes."""

import base64
import json

import pytest

from tests.gateway.forks.helpers import fork
from tests.harness import run_gateway
from tests.rigs.chromium import browser_config, serve_site

CHALLENGE = {"status": 401, "headers": {"WWW-Authenticate": 'Basic realm="staff"'}}
LOOK = """[new Date(0).getHours(), navigator.userAgent, document.cookie,
    (await navigator.permissions.query({name: 'camera'})).state,
    (await new Promise(done => navigator.geolocation.getCurrentPosition(done))).coords.latitude]"""


def log_in(client, site):
    """Return the URL of a page that asks for a login, once the browser has been given one."""
    url = site.add("<title>Inside</title>", **CHALLENGE)
    assert f"`http_credentials` for {site.origin}" in str(client.call("browser:navigate", url=url))
    login = {"origin": site.origin, "username": "ada", "password": "hunter2"}
    assert client.call("browser:configure", http_credentials=login)["status"] == 200
    sent = site.requests[url.removeprefix(site.origin)][0]["Authorization"]
    assert sent == f"Basic {base64.b64encode(b'ada:hunter2').decode()}"
    return url


def test_options_keep_the_session_and_come_back_in_a_fork_but_for_credentials(
    gateway, client, site, js
):
    url = log_in(client, site)
    assert js(f"document.cookie = 'a=1'; return (await fetch('{url}')).status") == 200
    with serve_site() as other:
        assert client.call("browser:new_tab", url=other.add("", **CHALLENGE))["status"] == 401
        client.call("browser:close_tab")
    assert "timezone" in client.error("browser:configure", timezone="Mars/Base").message
    client.call(
        "browser:configure",
        timezone="Asia/Tokyo",
        user_agent="Probe/1",
        permissions=["camera"],
        geolocation={"latitude": 35, "longitude": 139},
    )
    expected = [9, "Probe/1", "a=1", "granted", 35]
    assert js(LOOK) == expected
    assert "browser: its HTTP credentials" in client.call("session:checkpoint")["not_saved"]
    with fork(gateway, client) as child:
        assert child.call("browser:evaluate", expression=LOOK)["value"] == expected
        assert child.call("browser:reload")["status"] == 401
    seen = json.dumps(client.call("session:history"))
    assert "Asia/Tokyo" in seen and "hunter2" not in seen


def test_a_model_can_cure_an_untrusted_certificate(client):
    with serve_site(https=True) as site:
        url = site.add("<title>Secure</title>")
        assert (
            "browser_configure `ignore_https_errors`"
            in client.error("browser_navigate", url=url).message
        )
        client.call("browser_configure", ignore_https_errors=True)
        assert client.call("browser_navigate", url=url)["title"] == "Secure"


@pytest.mark.slow
def test_credentials_work_where_the_proxy_has_a_password_too(tmp_path, site):
    config = browser_config(confinement="none", spare_contexts=0)
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        log_in(client, site)

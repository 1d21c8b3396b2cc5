"""Starting the sample app in a box, and visiting its preview."""

import http.client
import json
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

APP = Path(__file__).with_name("app.py").read_text()


def start_app(client, *ports):
    """Serve the sample app on these ports of the box, and return the URLs of their previews."""
    client.call("bash:run", command="cat > app.py", stdin=APP)
    job = client.call("bash:start", command=f"python3 app.py {' '.join(map(str, ports))}")["job"]
    assert "listening" in client.call("bash:read", job=job, pattern="listening")["stdout"]
    return [client.call("port:expose", port=port)["url"] for port in ports]


@contextmanager
def visit(url, path="/", method="GET", headers=None, body=None, port=None, address="127.0.0.1"):
    """Yield the response. As a browser does, it finds names under `localhost` on loopback."""
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(address, port or parts.port, 60)) as connection:
        connection.request(method, path, body, {"Host": parts.netloc, **(headers or {})})
        with connection.getresponse() as response:
            yield response


def status(url, *arguments, **options):
    with visit(url, *arguments, **options) as response:
        return response.status


def seen(url, *arguments, **options):
    """What the app says of the request that it got."""
    with visit(url, *arguments, **options) as response:
        assert response.status == 200, response.read()
        return json.load(response)

import pytest
from websockets.exceptions import InvalidStatus

SECRET = "first line 'of\" the $key\nthe-operator-s-secret"


def save(client, **params):
    return client.call("session:checkpoint", **params)["checkpoint"]


def fork(gateway, client, **params):
    return gateway.connect(f"checkpoint={save(client, **params)}")


def refusal(gateway, query, **options):
    """Return the status and the words with which a connection is refused."""
    with pytest.raises(InvalidStatus) as refused:
        gateway.connect(query, **options)
    return refused.value.response.status_code, refused.value.response.body.decode()

import pytest


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "code": {}}}


@pytest.fixture
def language():
    return "python"


class Cells:
    def __init__(self, client, language):
        self.client, self.language = client, language

    def start(self, code, **params):
        return self.client.start("code:run", code=code, language=self.language, **params)

    def run(self, code, **params):
        return self.client.finish(self.start(code, **params))

    def value(self, code):
        result = self.run(code)
        assert result["error"] is None, result
        return result["value"]

    def cancel_once_it_prints(self, code):
        call = self.start(code)
        self.client.next_event(call)
        self.client.call("call:cancel", id=call)
        assert self.client.failure(call).code == -32800

    def is_running(self, pid):
        return self.client.bash(f"grep -q '^State:.[^Z]' /proc/{pid}/status")["exit_code"] == 0


@pytest.fixture
def cells(client, language):
    cells = Cells(client, language)
    yield cells
    assert cells.value("6 * 7") == "42"

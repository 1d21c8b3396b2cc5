import pytest

HOG = "held = [b'x' * 2**20 for _ in range(1000)]"
FILLER = "with open('big', 'wb') as file: [file.write(bytes(2**20)) for _ in range(100)]"


@pytest.fixture(scope="module")
def config():
    limits = {"memory_mb": 200, "disk_mb": 20}
    return {"box": {"limits": limits}, "resources": {"bash": {}, "code": {}}}


@pytest.mark.parametrize(("code", "limit"), [(HOG, "memory"), (FILLER, "disk"), ("1 / 0", None)])
def test_code_names_the_limit_that_it_met(cells, code, limit):
    result = cells.run(code)
    assert result["error"] and result["limit"] == limit


@pytest.mark.parametrize(("code", "limit"), [(HOG, "memory"), (FILLER, "disk"), ("1 / 0", None)])
def test_a_job_names_the_limit_that_it_met(client, code, limit):
    job = client.call("bash:start", command=f'python3 -c "{code}"')["job"]
    result = client.call("bash:read", job=job, timeout=60)
    assert result["exit_code"] and result["limit"] == limit


def test_an_error_that_only_mentions_enospc_is_no_full_disk(client):
    assert client.call("code:run", code="assert False, 'test_handles_ENOSPC'")["limit"] is None

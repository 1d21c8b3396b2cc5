"""`search` through Serper and `translate` through DeepL, and how either copes with trouble."""

import json
import time
from email.utils import formatdate

import pytest

from tests.harness import run_gateway
from tests.sandbox.egress.origin import Origin
from tests.sandbox.web import stand_ins
from tests.sandbox.web.stand_ins import KEY, StandIn

NOW = {"Retry-After": "0"}


@pytest.fixture(scope="module")
def serper():
    with StandIn(stand_ins.serper) as server:
        yield server


@pytest.fixture(scope="module")
def deepl():
    with StandIn(stand_ins.deepl) as server:
        yield server


@pytest.fixture(autouse=True)
def fresh(serper, deepl):
    serper.reset()
    deepl.reset()


@pytest.fixture(scope="module")
def config(serper, deepl):
    return {
        "box": {"network": {"mode": "none"}},
        "apis": {
            "websearch": {"api_key": f"{KEY}\n", "url": serper.url, "max_results": 25},
            "translate": {"api_key": KEY, "url": f"{deepl.url}/v2/translate"},
        },
    }


def test_search(client, serper):
    query = 'tide "tables" & 潮'
    found = client.call("search", query=query, count=2, page=3, recency="week", language="pt-BR")
    assert found["results"] == [
        {"title": query, "url": "https://5.example/", "snippet": "", "date": "Mar 3, 2026"},
        {"title": query, "url": "https://6.example/", "snippet": "…"},
    ]
    sent = {"q": query, "num": 2, "page": 3, "hl": "pt-br", "tbs": "qdr:w"}
    assert json.loads(serper.bodies[0]) == sent


def test_pages_longer_than_google_s_skip_and_repeat_nothing(client, serper):
    pages = [client.call("search", query="a", page=page)["results"] for page in (1, 2, 3)]
    assert [len(page) for page in pages] == [25, 25, 7]
    urls = [hit["url"] for page in pages for hit in page]
    assert urls == [f"https://{n}.example/" for n in range(1, 58)]
    assert [json.loads(body)["page"] for body in serper.bodies] == [1, 2, 3, 3, 4, 5, 6, 7]


def test_a_caller_cannot_change_the_operators_settings(client, serper):
    assert len(client.call("search", query="a", count=100)["results"]) == 25
    for setting in "url", "api_key", "max_results", "timeout":
        assert client.error("search", query="a", **{setting: serper.url}).code == -32602
    assert KEY not in json.dumps(client.call("tools:list"))


def test_sessions_share_a_connection(gateway, serper):
    for _ in range(3):
        with gateway.connect() as client:
            client.call("search", query="a")
    assert len({seen.client_port for seen in serper.seen}) == 1


@pytest.mark.parametrize(
    ("reply", "attempts", "code", "words"),
    [
        ((403, {"message": f"Bad key {KEY}"}), 1, -32003, "apis.websearch.api_key"),
        ((400, {"message": "Not enough credits", "statusCode": 400}), 1, -32004, "quota is spent"),
        ((400, {"message": "Query not allowed"}), 1, -32001, "Query not allowed"),
        ((429, {}, NOW), 3, -32004, "throttling"),
        ((429, {}, {"Retry-After": "3600"}), 1, -32004, "again in 3600 s"),
        ((429, {}, {"Retry-After": formatdate(2**32, usegmt=True)}), 1, -32004, "again in"),
        ((503, "<html>", NOW), 3, -32001, "having trouble"),
        ((200, "<html>"), 1, -32001, "apis.websearch.url"),
        ((307, {}, {"Location": "/elsewhere"}), 1, -32001, "redirect"),
    ],
)
def test_each_trouble_has_its_message(gateway, client, serper, reply, attempts, code, words):
    serper.scripted = [reply] * 5
    failure = client.error("search", query="a")
    assert (failure.code, len(serper.seen)) == (code, attempts)
    assert words in failure.message
    assert KEY not in failure.message + gateway.log


def test_a_retry_waits_as_asked_and_survives_a_broken_connection(client, serper):
    serper.scripted = [(429, {}, {"Retry-After": "1"}), (None, None)]
    started = time.monotonic()
    assert client.call("search", query="a", count=1)["results"]
    assert time.monotonic() - started >= 1.5  # the second pause is 0.5 to 1 s


@pytest.mark.parametrize(
    ("asked", "used"),
    [
        ("de", "de"),
        ("DE-at", "de"),
        ("en", "en-us"),
        ("en_GB", "en-gb"),
        ("zh-TW", "zh-hant"),
        ("fr-CA", "fr-ca"),
        ("de_CH", "de-ch"),
        ("fr-BE", "fr"),
    ],
)
def test_translate(client, asked, used):
    translation = client.call("translate", text=" la mer\n", target=asked)
    assert translation == {"text": " LA MER\n", "source": "fr", "target": used}


def test_a_source_loses_its_region(client):
    assert client.call("translate", text="sea", target="de", source="en-US")["source"] == "en"


@pytest.mark.parametrize("piece", ["a line.\r\n\r\n  ", "海", "\x01"], ids=repr)
def test_a_long_text_goes_in_parts_and_comes_back_whole(client, deepl, piece):
    text = piece * (100_000 // len(piece))
    assert client.call("translate", text=text, target="de")["text"] == text.upper()
    assert len(deepl.seen) > 1


def test_what_needs_no_request_costs_none(client, deepl):
    assert client.call("translate", text=" \n", target="de")["text"] == " \n"
    assert "language code" in client.error("translate", text="a", target="German").message
    assert client.error("translate", text="a" * 100_001, target="de").code == -32004
    assert deepl.seen == []


def test_deepl_refusals(client, deepl):
    assert "'target_lang' not supported" in client.error("translate", text="a", target="xx").message
    deepl.scripted = [(456, {"message": "Quota exceeded"})]
    assert "DeepL quota is spent" in client.error("translate", text="a", target="de").message


def test_without_keys_the_gateway_starts_and_says_what_to_set(tmp_path, serper, deepl):
    apis = {
        "websearch": {"api_key": "${SERPER_API_KEY}", "url": serper.url},
        "translate": {"url": deepl.url},
    }
    with (
        run_gateway(tmp_path, {"apis": apis}, env={"SERPER_API_KEY": None}) as gateway,
        gateway.connect() as client,
    ):
        assert "SERPER_API_KEY" in client.error("search", query="a").message
        failure = client.error("translate", text="a", target="de")
        assert (failure.code, "apis.translate.api_key" in failure.message) == (-32003, True)


def test_a_silent_service_runs_out_of_time(tmp_path):
    with Origin(lambda request: request.rfile.read()) as silent:
        apis = {"websearch": {"api_key": KEY, "url": silent.url, "timeout": 1}}
        with run_gateway(tmp_path, {"apis": apis}) as gateway, gateway.connect() as client:
            failure = client.error("search", query="a")
    assert (failure.code, "apis.websearch.timeout" in failure.message) == (-32002, True)

"""`search` through SearXNG and `translate` through LibreTranslate."""

import json
from urllib.parse import parse_qsl

import pytest

from tests.sandbox.web import stand_ins
from tests.sandbox.web.stand_ins import KEY, StandIn


@pytest.fixture(scope="module")
def searxng():
    with StandIn(stand_ins.searxng) as server:
        yield server


@pytest.fixture(scope="module")
def libre():
    with StandIn(stand_ins.libretranslate) as server:
        yield server


@pytest.fixture(scope="module")
def config(searxng, libre):
    return {
        "apis": {
            "websearch": {"provider": "searxng", "url": f"http://me:pw@{searxng.authority}/"},
            "translate": {"provider": "libretranslate", "url": libre.url, "api_key": KEY},
        }
    }


def test_search(client, searxng):
    query = "a&format=csv 潮"
    results = client.call("search", query=query, recency="year")["results"]
    assert len(results) == 10
    assert results[0] == {"title": query, "url": "https://0.example/", "snippet": "…"}
    sent = dict(parse_qsl(searxng.bodies[-1].decode()))
    assert sent == {"q": query, "format": "json", "pageno": "1", "time_range": "year"}
    assert searxng.seen[-1].headers["Authorization"] == "Basic bWU6cHc="


def test_paging_skips_nothing_and_repeats_nothing(client, searxng):
    searxng.reset()
    pages = [client.call("search", query="a", page=page)["results"] for page in range(1, 8)]
    assert [len(page) for page in pages] == [10] * 6 + [4]
    urls = [hit["url"] for page in pages for hit in page]
    assert urls == [f"https://{n}.example/" for n in range(64)]
    assert len(searxng.bodies) == 4  # its three pages, and the empty one after them
    assert client.call("search", query="a", page=8) == {"results": []}
    later = client.call("search", query="b", page=5, count=6)["results"]
    assert [hit["url"] for hit in later] == urls[24:30]


def test_failed_engines_are_not_mistaken_for_no_results(client, searxng):
    searxng.scripted = [
        (200, {"results": [], "unresponsive_engines": [["google", "CAPTCHA"]]}),
        (200, {"results": [], "unresponsive_engines": []}),
    ]
    assert "google (CAPTCHA)" in client.error("search", query="a").message
    assert client.call("search", query="a") == {"results": []}


def test_json_that_is_switched_off_is_explained(client, searxng):
    searxng.scripted = [(403, "Forbidden")]
    assert "search.formats" in client.error("search", query="a").message


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ("EN", "en"),
        ("PT-br", "pt-BR"),
        ("zh-Hans", "zh-CN"),
        ("zh-Hant", "zh-TW"),
        ("sr-Latn", "sr"),
    ],
)
def test_a_language_is_sent_as_searxng_takes_it(client, searxng, asked, sent):
    assert client.call("search", query="a", language=asked)["results"]
    assert dict(parse_qsl(searxng.bodies[-1].decode()))["language"] == sent


def test_searxng_s_limiter_is_named_and_not_asked_again(client, searxng):
    searxng.reset()
    searxng.scripted = [(429, "Too Many Requests")]
    assert "pass_ip" in client.error("search", query="a").message
    assert len(searxng.seen) == 1


@pytest.mark.parametrize(
    ("status", "said", "code"),
    [
        (403, "Invalid API key", -32003),
        (400, "Please contact the server operator to get an API key", -32003),
        (403, "Too many request limits violations", -32004),
        (429, "Slowdown: 30 per 1 minute", -32004),
    ],
)
def test_libretranslate_s_refusals_are_told_apart_and_not_retried(
    client, libre, status, said, code
):
    libre.reset()
    libre.scripted = [(status, {"error": said})]
    failure = client.error("translate", text="a", target="de")
    assert (failure.code, len(libre.seen)) == (code, 1)
    assert ("apis.translate.api_key" in failure.message) == (code == -32003)


def test_translate(client, libre):
    translation = client.call("translate", text="la mer", target="en-US")
    assert translation == {"text": "LA MER", "source": "fr", "target": "en"}
    assert json.loads(libre.bodies[-1])["api_key"] == KEY
    assert client.call("translate", text="sea", target="pt-BR", source="en")["source"] == "en"
    assert "xx is not supported" in client.error("translate", text="a", target="xx").message

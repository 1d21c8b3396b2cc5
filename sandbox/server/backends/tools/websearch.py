"""`search`: the web, through Serper or SearXNG."""

from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import msgspec
from cachetools import LRUCache
from msgspec import Meta, Struct

from sandbox.net.http.fetch import deadline
from sandbox.net.http.service import Service, ServiceSettings
from sandbox.server.backends import ToolError, register_api_tool

_SECTION = "apis.websearch"
_MAX_TEXT_CHARS = 1000
_KEPT_LISTINGS = 8
_GOOGLE_PAGE_SIZE = 10  # it gives no more, whatever is asked for
_REGIONS_OF_SCRIPTS = {"HANS": "CN", "HANT": "TW"}
_SEARXNG_CURES = {
    403: "The operator must add json to search.formats in its settings.yml.",
    429: "If its limiter is on, the operator must add this gateway to pass_ip in limiter.toml.",
}

Recency = Literal["day", "week", "month", "year"]
ResultCount = Annotated[int, Meta(ge=1, le=100)]


class SearchSettings(ServiceSettings, frozen=True):
    provider: Literal["serper", "searxng"] = "serper"
    max_results: ResultCount = 10


class Hit(Struct, omit_defaults=True):
    title: str
    url: str
    snippet: str
    date: str | None = None


class SearchResult(Struct):
    results: list[Hit]


class _Query(Struct):
    """A search for the results from position `start` up to `end`."""

    text: str
    start: int
    end: int
    recency: Recency | None
    language: str | None


@register_api_tool("search", config_key="websearch", settings=SearchSettings, read_only=True)
async def search(
    query: Annotated[str, Meta(pattern=r"\S", max_length=2048)],
    count: ResultCount | None = None,
    page: Annotated[int, Meta(ge=1, le=100)] = 1,
    recency: Recency | None = None,
    language: Annotated[str, Meta(pattern=r"^[A-Za-z]{2,3}(-[A-Za-z]{2,4})?$")] | None = None,
    *,
    session_info: dict[str, Any],
    **config: Any,
) -> SearchResult:
    """Search the web. Returns titles, URLs and snippets; read a result in full with `visit`.

    Args:
        query: Operators such as `site:` and quotes work.
        count: By default the operator's maximum, usually 10.
        language: Such as `en` or `pt-BR`.
    """
    settings = msgspec.convert(config, SearchSettings)
    count = min(count or settings.max_results, settings.max_results)
    asked = _Query(query, (page - 1) * count, page * count, recency, language and _locale(language))
    with deadline(settings.timeout, f"{_SECTION}.timeout"):
        if settings.provider == "serper":
            return SearchResult(await _page_serper(asked, settings))
        return SearchResult(await _page_searxng(asked, settings, session_info))


def _locale(code: str) -> str:
    """A language code as `pt` or `pt-BR`, the only forms that SearXNG takes."""
    language, _, subtag = code.upper().partition("-")
    region = _REGIONS_OF_SCRIPTS.get(subtag, subtag)
    return f"{language.lower()}-{region}" if len(region) == 2 else language.lower()


def _hit(title: str | None, url: str, snippet: str | None, date: str | None) -> Hit:
    return Hit((title or "")[:_MAX_TEXT_CHARS], url, (snippet or "")[:_MAX_TEXT_CHARS], date)


def _present(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


class _SerperHit(Struct):
    link: str | None = None
    title: str | None = None
    snippet: str | None = None
    date: str | None = None


class _SerperAnswer(Struct):
    organic: tuple[_SerperHit, ...] = ()


async def _page_serper(query: _Query, settings: SearchSettings) -> list[Hit]:
    """One page of results, put together from several of Serper's if it is longer than they are."""
    serper = Service("Serper", _SECTION, settings)
    url = serper.url("/search", "https://google.serper.dev")
    size = min(query.end - query.start, _GOOGLE_PAGE_SIZE)
    hits: list[Hit] = []
    for first in range(query.start - query.start % size, query.end, size):
        fields = _present(
            q=query.text,
            num=size,
            page=first // size + 1,
            hl=query.language and query.language.lower(),
            tbs=query.recency and f"qdr:{query.recency[0]}",
        )
        body = msgspec.json.encode(fields)
        answer = await serper.post(url, body, _SerperAnswer, {"X-API-KEY": serper.key()})
        if not answer.organic:
            break
        wanted = answer.organic[max(0, query.start - first) : min(size, query.end - first)]
        hits += [_hit(hit.title, hit.link, hit.snippet, hit.date) for hit in wanted if hit.link]
    return hits


class _SearxngHit(Struct, rename="camel"):
    url: str | None = None
    title: str | None = None
    content: str | None = None
    published_date: str | None = None


class _SearxngAnswer(Struct):
    results: list[_SearxngHit]
    unresponsive_engines: tuple[tuple[str, str], ...] = ()


class _Listing(Struct):
    """The hits on SearXNG's first `pages` pages, by URL: its pages overlap."""

    hits: dict[str, Hit] = {}
    pages: int = 0


async def _page_searxng(
    query: _Query, settings: SearchSettings, state: dict[str, Any]
) -> list[Hit]:
    """One page of results. SearXNG sizes its own pages, so ours is cut from a listing of them."""
    # A session's latest searches are kept, so that their pages fit together and are fetched once.
    kept = state.setdefault("listings", LRUCache(_KEPT_LISTINGS))
    key = query.text, query.recency, query.language
    if not query.start or key not in kept:
        kept[key] = _Listing()
    listing: _Listing = kept[key]
    while (known := len(listing.hits)) < query.end:
        number = listing.pages + 1
        answer = await _ask_searxng(query, number, settings)
        for h in answer.results:
            if h.url:
                listing.hits.setdefault(h.url, _hit(h.title, h.url, h.content, h.published_date))
        if len(listing.hits) == known:
            if answer.unresponsive_engines and known <= query.start:
                failures = ", ".join(f"{name} ({why})" for name, why in answer.unresponsive_engines)
                raise ToolError(
                    f"SearXNG found nothing, but some of its engines failed: {failures}."
                )
            break
        listing.pages = max(listing.pages, number)
    return list(listing.hits.values())[query.start : query.end]


async def _ask_searxng(query: _Query, page: int, settings: SearchSettings) -> _SearxngAnswer:
    searxng = Service("SearXNG", _SECTION, settings, _SEARXNG_CURES, retries_throttling=False)
    fields = _present(
        q=query.text,
        format="json",
        pageno=page,
        language=query.language,
        time_range=query.recency,
    )
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    body = urlencode(fields).encode()
    return await searxng.post(searxng.url("/search"), body, _SearxngAnswer, headers)

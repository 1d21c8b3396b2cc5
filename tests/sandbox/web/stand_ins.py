"""Loopback stand-ins for the outside APIs, which check requests as the real ones do.

DeepL follows developers.deepl.com, SearXNG docs.searxng.org and LibreTranslate its own source.
Serper publishes no reference, so its shapes are those that its users report.
"""

import json
import re
from urllib.parse import parse_qsl

from tests.sandbox.egress.origin import Origin

KEY = "the-secret-key"


class StandIn(Origin):
    """Gives the `scripted` (status, body, headers) first, then answers as `api` does."""

    def __init__(self, api):
        super().__init__(self._respond)
        self.api = api
        self.reset()

    def reset(self):
        self.scripted, self.bodies, self.seen = [], [], []

    def _respond(self, request):
        self.bodies.append(body := request.body())
        status, answer, *headers = (
            self.scripted.pop(0) if self.scripted else self.api(request, body)
        )
        if status is None:
            request.close_connection = True
        else:
            request.reply(json.dumps(answer).encode(), status, *headers)


def is_json_post(request, path):
    sent = request.command, request.path, request.headers["Content-Type"]
    return sent == ("POST", path, "application/json")


def serper(request, body):
    if request.headers["X-API-KEY"] != KEY:
        return 403, {"message": "Unauthorized.", "statusCode": 403}
    if not is_json_post(request, "/search"):
        return 404, {"message": "Not found", "statusCode": 404}
    asked = json.loads(body)
    size = min(asked.get("num", 10), 10)  # Google's pages hold no more
    first = size * (asked.get("page", 1) - 1) + 1
    organic = [
        {"title": asked["q"], "link": f"https://{n}.example/", "snippet": "…", "position": n}
        for n in range(first, min(first + size, 58))
    ]
    for hit in organic[:1]:
        del hit["snippet"]
        hit["date"] = "Mar 3, 2026"
    return 200, {"searchParameters": asked, "organic": organic, "credits": 1}


def searxng(request, body):
    form = request.headers["Content-Type"] == "application/x-www-form-urlencoded"
    asked = dict(parse_qsl(body.decode())) if form and request.path == "/search" else {}
    if "q" not in asked or asked.get("format") != "json":
        return 400, {"error": "No query"}
    if not re.fullmatch("[a-z]{2,3}(-[a-zA-Z]{2})?", asked.get("language", "en")):
        return 400, {"error": "Invalid value for parameter language"}
    first = 22 * (int(asked.get("pageno", 1)) - 1)  # as engines' rankings differ, pages overlap
    results = [
        {"url": f"https://{n}.example/", "title": asked["q"], "content": "…", "publishedDate": None}
        for n in range(first, min(first + 25, 64))
    ]
    return 200, {"query": asked["q"], "results": results, "unresponsive_engines": []}


def deepl(request, body):
    if request.headers["Authorization"] != f"DeepL-Auth-Key {KEY}":
        return 403, {"message": "Forbidden"}
    if not is_json_post(request, "/v2/translate"):
        return 404, {"message": "Not found"}
    if len(body) > 128 * 1024:
        return 413, {"message": "Request Entity Too Large"}
    asked = json.loads(body)
    variants = {"DE-CH", "EN-GB", "EN-US", "FR-CA", "PT-BR", "PT-PT", "ZH-HANT"}
    if asked["target_lang"] not in {"DE", "FR", "NB", *variants}:
        return 400, {"message": "Value for 'target_lang' not supported."}
    if (source := asked.get("source_lang", "FR")) not in {"EN", "FR"}:
        return 400, {"message": "Value for 'source_lang' not supported."}
    texts = [{"detected_source_language": source, "text": t.strip().upper()} for t in asked["text"]]
    return 200, {"translations": texts}


def libretranslate(request, body):
    asked = json.loads(body) if is_json_post(request, "/translate") else {}
    if asked.get("api_key", KEY) != KEY:
        return 403, {"error": "Invalid API key"}
    for name in "q", "source", "target":
        if not asked.get(name):
            return 400, {"error": f"Invalid request: missing {name} parameter"}
    if asked["target"].lower() not in {"de", "en", "pt-br"}:
        return 400, {"error": f"{asked['target']} is not supported"}
    answer = {"translatedText": asked["q"].upper()}
    if asked["source"] == "auto":
        answer["detectedLanguage"] = {"confidence": 90.0, "language": "fr"}
    return 200, answer

"""`translate`: text into another language, through DeepL or LibreTranslate."""

import re
from collections.abc import Container
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sandbox.content.text import part_of
from sandbox.net.http.fetch import deadline
from sandbox.net.http.service import Service, ServiceSettings
from sandbox.server.backends import InvalidParams, OverLimit, Seconds, register_api_tool

MAX_TEXT_CHARS = 100_000

_SECTION = "apis.translate"
_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z0-9]{2,4}){0,2}")
_SYNONYMS = {
    "no": "nb",
    "zh-cn": "zh-hans",
    "zh-sg": "zh-hans",
    "zh-hk": "zh-hant",
    "zh-tw": "zh-hant",
}
# The variants that each provider tells apart. Any other falls back on its language.
_DEEPL_VARIANTS = {"de-ch", "en-gb", "es-419", "fr-ca", "pt-br", "zh-hans", "zh-hant"}
_LIBRE_VARIANTS = {"pt-br", "zh-hant"}
_DEEPL_DEFAULTS = {"en": "en-us", "pt": "pt-pt"}  # it has deprecated these bare codes as targets


class TranslateSettings(ServiceSettings, frozen=True):
    provider: Literal["deepl", "libretranslate"] = "deepl"
    timeout: Seconds = 120
    # DeepL takes 128 KiB, and JSON can spend six bytes on a character.
    max_request_chars: Annotated[int, Meta(ge=100, le=20_000)] = 20_000


class Translation(Struct):
    """The translated text, and the languages as the provider took them."""

    text: str
    source: str | None
    target: str


@register_api_tool("translate", settings=TranslateSettings, read_only=True)
async def translate(
    text: str, target: str, source: str | None = None, **config: Any
) -> Translation:
    """Translate text into another language.

    Args:
        text: Plain text, up to 100,000 characters.
        target: The code of the language to translate into, such as `de`, `ja` or `en-GB`.
        source: The code of the text's language. It is detected if left out.
    """
    settings = msgspec.convert(config, TranslateSettings)
    if len(text) > MAX_TEXT_CHARS:
        raise OverLimit(f"The text is over {MAX_TEXT_CHARS:,} characters. Send it in parts.")
    target = _language("target", target)
    source = _language("source", source) if source and source != "auto" else None
    ask = _ask_deepl if settings.provider == "deepl" else _ask_libretranslate
    translated: list[Translation] = []
    output, start = "", 0
    with deadline(settings.timeout, f"{_SECTION}.timeout"):
        while start < len(text):
            part = part_of(text, start, settings.max_request_chars).text
            start += len(part)
            # Providers trim whitespace, which would run the parts together.
            if words := part.strip():
                translated.append(await ask(words, source, target, settings))
                part = part.replace(words, translated[-1].text, 1)
            output += part
    if not translated:
        return Translation(output, source, target)
    return msgspec.structs.replace(translated[0], text=output)


def _language(parameter: str, code: str) -> str:
    code = code.strip().lower().replace("_", "-")
    if not _LANGUAGE.fullmatch(code):
        raise InvalidParams(f"`{parameter}` must be a language code, such as de, ja or en-GB.")
    code = "-".join(code.split("-")[:2])
    return _SYNONYMS.get(code, code)


def _supported_form(code: str, variants: Container[str] = ()) -> str:
    return code if code in variants else code.partition("-")[0]


class _DeeplText(Struct):
    text: str
    detected_source_language: str = ""


class _DeeplAnswer(Struct):
    translations: tuple[_DeeplText]


async def _ask_deepl(
    text: str, source: str | None, target: str, settings: TranslateSettings
) -> Translation:
    deepl = Service("DeepL", _SECTION, settings)
    host = "api-free.deepl.com" if deepl.key().endswith(":fx") else "api.deepl.com"
    target = _supported_form(target, _DEEPL_VARIANTS)
    target = _DEEPL_DEFAULTS.get(target, target)
    fields = {"text": [text], "target_lang": target.upper()}
    if source:
        fields["source_lang"] = _supported_form(source).upper()
    url = deepl.url("/v2/translate", f"https://{host}")
    headers = {"Authorization": f"DeepL-Auth-Key {deepl.key()}"}
    answer = await deepl.post(url, msgspec.json.encode(fields), _DeeplAnswer, headers)
    (result,) = answer.translations
    return Translation(result.text, result.detected_source_language.lower() or source, target)


class _LibreDetection(Struct):
    language: str


class _LibreAnswer(Struct, rename="camel"):
    translated_text: str
    detected_language: _LibreDetection | None = None


async def _ask_libretranslate(
    text: str, source: str | None, target: str, settings: TranslateSettings
) -> Translation:
    libre = Service("LibreTranslate", _SECTION, settings, retries_throttling=False)
    source = source and _supported_form(source, _LIBRE_VARIANTS)
    target = _supported_form(target, _LIBRE_VARIANTS)
    fields = {"q": text, "source": source or "auto", "target": target, "format": "text"}
    if settings.api_key.strip():
        fields["api_key"] = libre.key()
    answer = await libre.post(libre.url("/translate"), msgspec.json.encode(fields), _LibreAnswer)
    source = answer.detected_language.language if answer.detected_language else source
    return Translation(answer.translated_text, source and source.lower(), target)

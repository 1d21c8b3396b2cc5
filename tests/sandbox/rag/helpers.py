"""What the rag tests share."""

DOCUMENTS = [
    {"id": "tides", "text": "The moon's gravity raises the sea twice a day."},
    {"id": "bread", "text": "Yeast ferments sugar, and the gas makes dough rise."},
    {"id": "fault", "text": "Error ZX-4471 means that the pump's filter is blocked."},
    {"id": "cats", "text": "A kitten purrs and chases balls of wool."},
]


def serving(**settings):
    return {"resources": {"rag": {"config": settings}}}


def ids(client, query, **params):
    return [found["id"] for found in client.call("rag:search", query=query, **params)["results"]]


def whole(client, id, **params):
    """A document's text, page by page."""
    text, offset = "", 0
    while offset is not None:
        page = client.call("rag:get", id=id, offset=offset, **params)
        text, offset = text + page["text"], page["next_offset"]
    return text


def collections(client):
    return {info["name"]: info for info in client.call("rag:collections")["collections"]}


def prose(word, sentences):
    return " ".join(f"Sentence {n} is about the {word}." for n in range(sentences))


def engine(gateway):
    [process] = gateway.find(lambda p: "rag.engine" in " ".join(p.cmdline()))
    return process

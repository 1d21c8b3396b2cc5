"""Indexing and searching with the default model, through a socket."""

import json

import pytest

from tests.sandbox.rag.helpers import DOCUMENTS, collections, ids, prose, whole

AWKWARD = ["'", "a'' OR 1=1 --", '"', "\\", "\\'", "`id`", "%_", "a\0b", "東京 🚢", " ", "x" * 3000]
BOOKS = {
    "a": {"year": 1999, "lang": "en", "tags": ["sea", "war"], "author": {"name": "Ada"}},
    "b": {"year": 2020.0, "lang": "de", "tags": ["sea"], "date": "2024-06-30", "new": True},
    "c": {"year": 2024, "lang": "en", "date": "2024-07-01", "new": None, "serial": 2**62 + 1},
    "d": {"year": "2024", "new": 1, "serial": 2**62, "depth": -1.5},
}


@pytest.fixture(scope="module", autouse=True)
def loaded(gateway):
    with gateway.connect() as client:
        client.call("rag:index", documents=DOCUMENTS, collection="facts")
        books = [{"id": id, "text": f"book {id}", "metadata": m} for id, m in BOOKS.items()]
        client.call("rag:index", documents=books, collection="books")


def test_each_mode_finds_what_it_should(client):
    by_meaning, by_word = "feline pet", "ZX-4471"
    for mode in ("vector", "hybrid"):
        assert ids(client, by_meaning, collection="facts", mode=mode)[0] == "cats"
    assert ids(client, by_meaning, collection="facts", mode="keyword") == []
    assert ids(client, by_word, collection="facts", mode="keyword") == ["fault"]
    assert ids(client, by_word, collection="facts")[0] == "fault"
    assert ids(client, "the FERMENTING", collection="facts", mode="keyword") == ["bread"]


def test_a_text_is_as_like_itself_as_can_be(client):
    found = client.call("rag:search", query=DOCUMENTS[0]["text"], collection="facts", mode="vector")
    scores = [passage["score"] for passage in found["results"]]
    assert scores[0] == pytest.approx(1, abs=1e-4)
    assert scores == sorted(scores, reverse=True)


def test_a_vector_does_not_depend_on_the_texts_sent_with_it(client, collection):
    def scores(queries, collection):
        found = client.call(
            "rag:batch_search", queries=queries, collection=collection, mode="vector"
        )
        return {passage["id"]: passage["score"] for passage in found["results"][0]}

    for document in DOCUMENTS:
        client.call("rag:index", documents=[document], collection=collection)
    together = scores(["a pet", "an ocean", "the loaf", "ZX-4471"], "facts")
    assert together == pytest.approx(scores(["a pet"], collection), abs=1e-5)


def test_a_record_is_found_by_its_code_among_others_of_like_meaning(client, collection):
    names = {"0AK": "Pilot Station", "11R": "Brenham", "11RX": "Airport Road", "2W5": "Air Park"}
    documents = [
        {"id": f"airports#{code}", "text": f"iata: {code}\nname: {name}"}
        for code, name in names.items()
    ]
    client.call("rag:index", documents=documents, collection=collection)
    found = client.call("rag:search", query="Where is airport 11R?", collection=collection)
    assert found["results"][0]["id"] == "airports#11R"
    scores = [passage["score"] for passage in found["results"]]
    assert scores == sorted(scores, reverse=True) and 0 <= scores[-1] < scores[0] <= 1


@pytest.mark.parametrize("mode", ["hybrid", "vector", "keyword"])
def test_any_query_is_legal(client, mode):
    queries = [*AWKWARD, "", '"blocked pump', "a AND (b OR", "text:*~", "\u200b", "word " * 100_000]
    found = client.call("rag:batch_search", queries=queries, collection="facts", mode=mode)
    assert len(found["results"]) == len(queries)
    assert ids(client, '"filter is blocked"', collection="facts", mode=mode)[0] == "fault"


def test_words_are_found_inside_cjk_sentences_and_identifiers(client):
    texts = {
        "ja": "東京は日本の首都で、寿司が有名です。",
        "zh": "长城是中国古代的军事防御工程。",
        "code": "call os.path.realpath or make_archive",
        "band": "The Who, in a café",
        "hash": "sha256 " + "9f86d081" * 8,
    }
    documents = [{"id": id, "text": text} for id, text in texts.items()]
    client.call("rag:index", documents=documents, collection="session")
    queries = {"寿司": "ja", "军事": "zh", "realpath": "code", "archive": "code", "cafe": "band"}
    for query, id in (queries | {"the": "band", "9f86d081" * 8: "hash"}).items():
        assert ids(client, query, collection="session", mode="keyword") == [id]
        assert ids(client, query, collection="session")[0] == id


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, "abcd"),
        ({"lang": "en"}, "ac"),
        ({"lang": ["de", "fr"]}, "b"),
        ({"lang": []}, ""),
        ({"lang": {"$ne": "en"}}, "bd"),
        ({"lang": {"$nin": []}}, "abcd"),
        ({"tags": "sea", "lang": "en"}, "a"),
        ({"year": 2020}, "b"),
        ({"year": "2024"}, "d"),
        ({"year": {"$gte": 2020}}, "bc"),
        ({"year": {"gt": 1999, "lt": 2024}}, "b"),
        ({"depth": {"$lte": -1}}, "d"),
        ({"date": {"$gte": "2024-07"}}, "c"),
        ({"new": True}, "b"),
        ({"new": None}, "c"),
        ({"serial": 2**62}, "d"),
        ({"author.name": "Ada"}, "a"),
        ({"absent": {"$lt": 5}}, ""),
    ],
)
def test_filters(client, where, expected):
    for mode in ("vector", "keyword"):
        found = ids(client, "book", collection="books", mode=mode, where=where)
        assert "".join(sorted(found)) == expected
    assert "".join(sorted(ids(client, "", collection="books", where=where))) == expected


@pytest.mark.parametrize(
    ("where", "said"),
    [
        ({"year": {"$near": 1}}, "$gte"),
        ({"author": {"name": "Ada"}}, "author.name"),
        ({"year": {"$gt": [1]}}, "number or a string"),
        ({"url": {"$gt": "x" * 65}}, "64 bytes"),
        ({"year": {"$in": 1}}, "takes a list"),
        ({"$or": [{"year": 1}]}, "must all hold"),
        ({"year": list(range(1001))}, "1000"),
        ("year > 1", "where"),
    ],
)
def test_a_wrong_filter_is_explained(client, where, said):
    assert said in client.error("rag:search", query="x", collection="books", where=where).message


def test_ids_keys_and_values_are_only_ever_text(client, collection):
    documents = [{"id": text, "text": "same", "metadata": {text: text}} for text in AWKWARD]
    client.call("rag:index", documents=documents, collection=collection)
    for left, text in zip(range(len(AWKWARD), 0, -1), AWKWARD, strict=True):
        assert len(ids(client, "same", collection=collection, top_k=50)) == left
        assert ids(client, "same", collection=collection, where={text: text}) == [text]
        assert client.call("rag:get", id=text, collection=collection)["metadata"] == {text: text}
        assert client.call("rag:delete", ids=[text], collection=collection) == {"deleted": 1}


def test_a_long_document_gives_its_passage_and_reads_back_whole(client):
    needle = "The lighthouse keeper hid the brass key under the anchor."
    text = f"  {prose('harbour', 150)}\r\n\r\n{needle}\n\n{prose('東京', 150)}\n"
    call = client.start("rag:index", documents=[{"id": "log", "text": text}], collection="session")
    assert client.finish(call)["chunks"] > 6
    done = [event["data"]["done"] for event in client.events(call)]
    assert done == sorted(done) and done[-1] == len(text)

    passages = client.call("rag:search", query="where is the key?", collection="session")["results"]
    assert needle in passages[0]["text"] and len(passages) > 1
    for passage in passages:
        assert len(passage["text"]) < 3600
        assert text[passage["offset"] :].startswith(passage["text"])
    assert ids(client, "key", collection="session", per_document=1) == ["log"]
    assert ids(client, "", collection="session", where={}) == ["log"]
    assert whole(client, "log", collection="session", limit=997) == text
    assert client.call("rag:get", id="log", collection="session", offset=10**6)["text"] == ""


def test_indexing_an_id_again_replaces_all_of_it(client, collection):
    old = {"id": "doc", "text": prose("walrus", 150), "metadata": {"v": 1}}
    client.call("rag:index", documents=[old, DOCUMENTS[0]], collection=collection)
    twice = [{"id": "doc", "text": "A draft."}, {"id": "doc", "text": "A penguin."}]
    result = client.call("rag:index", documents=twice, collection=collection)
    assert (result["documents"], result["replaced"]) == (1, 1)
    assert ids(client, "walrus draft", collection=collection, mode="keyword") == []
    assert ids(client, "penguin", collection=collection, where={"v": 1}) == []
    assert whole(client, "doc", collection=collection) == "A penguin."
    assert collections(client)[collection]["chunks"] == 2


def test_a_collection_answers_the_same_from_memory_and_still_sees_writes(client, collection):
    client.call("rag:index", documents=DOCUMENTS, collection=collection)
    ask = {"query": "a pump for the sea", "collection": collection}
    first, *_, last = (client.call("rag:search", **ask)["results"] for _ in range(12))
    assert last == [found | {"score": pytest.approx(found["score"], abs=1e-4)} for found in first]
    client.call("rag:delete", ids=[document["id"] for document in DOCUMENTS], collection=collection)
    assert [client.call("rag:search", **ask)["results"] for _ in range(12)] == [[]] * 12


def test_concurrent_queries_each_get_their_own_answer(gateway):
    queries = {"feline pet": "cats", "ocean": "tides", "baking a loaf at home": "bread"}
    asked = list(queries) * 6
    clients = [gateway.connect() for _ in asked]
    calls = [
        client.start("rag:search", query=query, collection="facts", top_k=1)
        for client, query in zip(clients, asked, strict=True)
    ]
    for client, call, query in zip(clients, calls, asked, strict=True):
        with client:
            assert client.finish(call)["results"][0]["id"] == queries[query]


def test_a_batch_keeps_the_order_of_its_queries(client):
    found = client.call("rag:batch_search", queries=["pet", "", "ocean"], collection="facts")
    assert [[p["id"] for p in ps[:1]] for ps in found["results"]] == [["cats"], [], ["tides"]]


def test_the_session_collection_is_private_and_ends_with_the_session(gateway, client):
    client.call("rag:index", documents=[{"id": "s", "text": "Xylophone."}], collection="session")
    assert collections(client)["session"]["documents"] == 1
    with gateway.connect() as other:
        assert "session" not in collections(other)
        assert ids(other, "xylophone", collection="session") == []
        other.call("rag:index", documents=DOCUMENTS[:1], collection="session")
        assert ids(other, "xylophone", collection="session") == ["tides"]
    assert ids(client, "xylophone", collection="session") == ["s"]
    assert not list(gateway.directory.rglob("session*"))
    client.call("session:close", resource="rag")
    assert ids(client, "xylophone", collection="session") == []


def test_mistakes_are_explained_and_store_nothing(client, collection):
    assert "'facts'" in client.error("rag:search", query="x", collection="fact").message
    assert "no document" in client.error("rag:get", id="nope", collection="facts").message
    assert client.error("rag:index").code == -32602
    assert client.error("rag:delete", collection="facts", where={}).code == -32602
    assert client.error("rag:search", query="x", rerank=True).code == -32003
    for name in ("../up", "a/b", ".", "", "a\n", "x" * 65):
        assert client.error("rag:index", documents=DOCUMENTS, collection=name).code == -32602
    for metadata in (
        {"x": "y" * 9000},
        json.loads('{"a":' * 300 + "1" + "}" * 300),
        {"n": 10**400},
    ):
        documents = [DOCUMENTS[0], {"id": "big", "text": "t", "metadata": metadata}]
        failure = client.error("rag:index", documents=documents, collection=collection)
        assert failure.code == -32004 and "'big'" in failure.message
    assert collection not in collections(client)


def test_a_dropped_collection_is_gone_and_its_name_is_free(client, collection):
    for document in DOCUMENTS[:2]:
        client.call("rag:index", documents=[document], collection=collection)
        assert ids(client, "moon yeast", collection=collection) == [document["id"]]
        assert ids(client, "moon yeast", collection=collection, mode="keyword") == [document["id"]]
        assert client.call("rag:delete", collection=collection, drop=True) == {"deleted": 1}
        assert collection not in collections(client)

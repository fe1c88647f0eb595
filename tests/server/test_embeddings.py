"""Published embedders and rerankers behind the real server, with the stock clients."""

import json

import httpx
import numpy as np
import ollama
import openai
import pytest

from ropeway import InferenceEngine
from ropeway.batch.input_file import read_lines
from ropeway.batch.runner import run_lines
from ropeway.serving.served_model import ServedModel
from tests.support.fake_executor import FakeExecutor
from tests.support.http_server import serving
from tests.support.services import service_of

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin has 3.5 million inhabitants.",
    "Cats nap.",
]


def served(engine):
    with engine, serving(service_of(engine, ["m"])) as url, httpx.Client(base_url=url) as http:
        http.timeout = 60
        yield engine, http


@pytest.fixture(scope="module")
def embedder():
    yield from served(InferenceEngine.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))


@pytest.fixture(scope="module")
def reranker():
    yield from served(InferenceEngine.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2"))


@pytest.fixture(scope="module")
def generator():
    yield from served(InferenceEngine(FakeExecutor()))


def test_the_stock_client_gets_the_librarys_bits(embedder):
    engine, http = embedder
    expected, ids = engine.embed(TEXTS * 2), [engine.model.tokenizer.encode(t) for t in TEXTS * 2]
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused") as client:
        for options in ({"input": TEXTS * 2}, {"input": ids, "encoding_format": "float"}):
            answer = client.embeddings.create(model="m", **options)
            assert np.array_equal([each.embedding for each in answer.data], expected)
            assert answer.usage.total_tokens == sum(map(len, ids))
        [short] = client.embeddings.create(model="m", input=ids[0], dimensions=8).data
    assert short.embedding == pytest.approx(expected[0, :8] / np.linalg.norm(expected[0, :8]))


def test_ollamas_client_gets_long_text_cut(embedder):
    engine, http = embedder
    client, texts = ollama.Client(str(http.base_url)), [TEXTS[0], "a " * 300]
    expected = engine.embed(texts, truncate=True)
    assert np.array_equal(client.embed("m", texts).embeddings, expected)
    assert np.array_equal(client.embeddings("m", texts[0]).embedding, expected[0])
    assert client.embed("m", "").embeddings == []
    with pytest.raises(ollama.ResponseError, match="has 302"):
        client.embed("m", texts, truncate=False)


def test_reranking_gives_the_scores_of_sentence_transformers(reranker):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    body = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    results = reranker[1].post("/v1/rerank", json=body).json()["results"]
    assert [(r["index"], r["document"]["text"]) for r in results] == [(1, TEXTS[1]), (0, TEXTS[0])]
    assert [r["relevance_score"] for r in results] == pytest.approx([8.642, -4.320], abs=0.05)


@pytest.mark.parametrize(
    ("server", "path", "body", "words"),
    [
        ("embedder", "/v1/embeddings", {"input": ["a", "b " * 255]}, "`input[1]` has 257"),
        ("embedder", "/v1/embeddings", {"input": []}, "at least one"),
        ("embedder", "/v1/embeddings", {"input": [[]]}, "has no tokens"),
        ("embedder", "/v1/embeddings", {"input": [2**40]}, "ids run from 0 to 30521"),
        ("embedder", "/v1/embeddings", {"input": ["a", None]}, "strings, or lists"),
        ("embedder", "/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 385}, "from 1 to 384"),
        ("embedder", "/v1/embeddings", {"input": "a", "prompt_name": "x"}, "It has: none"),
        ("embedder", "/v1/embeddings", {"input": "a", "normalize": False}, "not supported"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["b " * 600]}, "604 with the query"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": [{}]}, "documents[0]"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "for reranking, not embedding"),
        ("embedder", "/v1/rerank", {"query": "a", "documents": ["b"]}, "not reranking"),
        ("generator", "/v1/embeddings", {"input": "a"}, "for generation, not embedding"),
        ("embedder", "/v1/completions", {"prompt": "a"}, "for embedding, not generation"),
        ("embedder", "/v1/responses", {"input": "a"}, "not generation"),
        ("embedder", "/v2/models/m/generate", {"text_input": "a"}, "not generation"),
        *[
            (
                "reranker",
                path,
                {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
                "not generation",
            )
            for path in ("/v1/chat/completions", "/v1/messages")
        ],
    ],
)
def test_bad_requests_are_told_why(request, server, path, body, words):
    response = request.getfixturevalue(server)[1].post(path, json=body)
    assert (response.status_code, words in response.text) == (400, True), response.text


def test_truncation_on_request(embedder):
    cases = [
        ({"truncate": True}, 256),
        *(({"truncate_prompt_tokens": n}, n % 257) for n in (-1, 9)),
    ]
    for fields, token_count in cases:
        answer = embedder[1].post("/v1/embeddings", json={"input": "a " * 300} | fields).json()
        assert answer["usage"]["prompt_tokens"] == token_count


def test_a_batch_file(embedder, tmp_path):
    engine, path = embedder[0], tmp_path / "in.jsonl"
    rows = [{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": i}} for i in (TEXTS, 1)]
    path.write_text("\n".join(map(json.dumps, rows)))
    good, bad = run_lines(ServedModel("m", engine.pipeline, engine.backend), read_lines(path), 2)
    vectors = [each["embedding"] for each in good["response"]["body"]["data"]]
    assert np.array_equal(vectors, engine.embed(TEXTS))
    assert bad["response"]["status_code"] == 400

"""Answers a question from a folder of Markdown and text files, with the stock `openai` client.

    ropeway serve HuggingFaceTB/SmolLM2-360M-Instruct \\
        sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/retrieval/ask.py docs "Which instruction sets do the kernels use?"
"""

import argparse
from pathlib import Path

import numpy as np
from openai import OpenAI

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS_PER_REQUEST = 256


def read_passages(folder: Path) -> list[str]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".md", ".txt"))
    paragraphs = (part for path in paths for part in path.read_text("utf-8").split("\n\n"))
    return [paragraph for paragraph in paragraphs if len(paragraph.split()) > 5]


def embed(client: OpenAI, texts: list[str], priority: str) -> np.ndarray:
    vectors = []
    for start in range(0, len(texts), TEXTS_PER_REQUEST):
        answer = client.embeddings.create(
            model=EMBEDDER,
            input=texts[start : start + TEXTS_PER_REQUEST],
            extra_body={"truncate": True, "priority": priority},
        )
        vectors += [each.embedding for each in answer.data]
    return np.array(vectors)


def rerank(client: OpenAI, question: str, passages: list[str]) -> list[str]:
    body = {"model": RERANKER, "query": question, "documents": passages, "top_n": 3}
    answer = client.post("/rerank", body=body | {"truncate": True}, cast_to=object)
    return [passages[result["index"]] for result in answer["results"]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a question from a folder of documents.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    if not (passages := read_passages(options.folder)):
        parser.error(f"{options.folder} has no paragraphs in .md or .txt files.")
    client = OpenAI(base_url=options.url, api_key="unused")

    index = embed(client, passages, "background")
    closeness = index @ embed(client, [options.question], "normal")[0]
    best = rerank(client, options.question, [passages[i] for i in np.argsort(-closeness)[:20]])
    prompt = "\n\n".join([*best, f"Answer from the text above: {options.question}"])
    messages = [{"role": "user", "content": prompt}]
    for chunk in client.chat.completions.create(
        model=options.model,
        messages=messages,
        temperature=0,
        frequency_penalty=0.5,
        max_tokens=200,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()

"""Embedding and reranking: requests that end in a vector for each text."""

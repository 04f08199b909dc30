"""Top-k search by dot product, behind the `searcher.Searcher` protocol. This package does not import numba.

`exact.ExactSearcher` scans all keys, and `approximate.FaissSearcher` scans part of a faiss index.
"""

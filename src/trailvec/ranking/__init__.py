"""Ranking: from queries to ranked lists of item indices.

`engine.rank_items` is the entry point. It collects candidates (`candidates`), computes their features
(`features`), scores them (`scoring`) and fills the remaining slots by vector search (`search`).
"""

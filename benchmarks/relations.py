"""Substitutes and complements on Complete Journey, evaluated by categories that the model is never given.

The top 5 of the 1,000 best sellers, among items with 20 events or more, from the oldest 80% of the rows.
Lift is the baskets of the newest 20% that hold a listed cross-category pair, over the expected count.

--validation stops at 66% and 80% of the rows, asks for the next 2,000 items instead, and also prints the
weights that a logistic regression gives the similarity signals. ranking/features/relations.py rounds those.
"""

import argparse
import tempfile

import numpy as np
import pyarrow.parquet as pq
from public_data import DATA_DIRECTORY
from scipy import optimize, sparse, special

import trailvec
from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray
from trailvec.ranking.features.relations import BEHAVIOUR_WEIGHTS, compute_similarity_signals
from trailvec.ranking.scoring import generate_candidates

MIN_EVENTS, K = 20, 5


def read_log():
    log = pq.read_table(DATA_DIRECTORY / "complete_journey/transactions.parquet").to_pandas()
    return log.sort_values(["transaction_timestamp", "basket_id"], kind="stable").astype({"product_id": str})


def encode_attribute(model, column):
    """Return a code for each item's value in this catalogue column. An item with none gets its own."""
    products = pq.read_table(DATA_DIRECTORY / "complete_journey/products.parquet").to_pylist()
    values = {str(product["product_id"]): product[column] for product in products}
    return np.unique([values.get(item) or item for item in model.items], return_inverse=True)[1]


def compute_lifts(model, test_rows, query_items, listed_items):
    """Return the pairs' lift over an expected count that allows for basket sizes, and one that does not."""
    rows = model.retriever.id_map.lookup_indices(test_rows["product_id"].tolist())
    baskets, _ = test_rows["basket_id"].factorize()
    shape, known = (len(model.items), baskets.max() + 1), rows >= 0
    incidence = sparse.csr_array((np.ones(known.sum()), (rows[known], baskets[known])), shape).sign()
    together = (incidence[query_items] * incidence[listed_items]).sum()
    counts = incidence.sum(1)
    marginals = incidence @ (incidence.sum(0) - 1)
    adjusted_lift = together * marginals.sum() / (marginals[query_items] @ marginals[listed_items])
    return adjusted_lift, together * shape[1] / (counts[query_items] @ counts[listed_items])


def print_results(model, test_rows, query_indices):
    types, categories = encode_attribute(model, "product_type"), encode_attribute(model, "product_category")
    allowed = model.items[: np.count_nonzero(model.counts >= MIN_EVENTS)]
    print("| List | Same product type | Another category | Lift | Plain lift |\n" + "| --- " * 5 + "|")
    for name, options in {
        "`similar`": {},
        "Input cosine": {"score": "input"},
        "Input-context product": {"score": "input-context"},
        "`substitute`": {"relation": "substitute"},
        "`complement`": {"relation": "complement"},
    }.items():
        lists = model.similar_batch([model.items[row] for row in query_indices], K, allowed, **options)
        query_items = query_indices.repeat(K)
        listed_items = model.retriever.id_map.lookup_indices(
            [item for results in lists for item, _ in results]
        )
        same, other = (
            types[query_items] == types[listed_items],
            categories[query_items] != categories[listed_items],
        )
        lift, plain = compute_lifts(model, test_rows, query_items[other], listed_items[other])
        print(f"| {name} | {same.mean():.1%} | {other.mean():.1%} | {lift:.1f} | {plain:.1f} |")


def fit_weights(model, query_indices):
    retriever, types = model.retriever, encode_attribute(model, "product_type")
    ranker = retriever.get_ranker("similar", relation="substitute")
    candidate_set = generate_candidates(
        retriever.get_tables("similar"), ranker, Queries(RaggedArray.from_singletons(query_indices))
    )
    signals, usable = (
        compute_similarity_signals(candidate_set),
        model.counts[candidate_set.candidates.values] >= MIN_EVENTS,
    )
    # In a log of purchases, event_lift equals purchase_lift.
    signals = {name: signals[name] for name in BEHAVIOUR_WEIGHTS if name != "event_lift"}
    values = np.column_stack([*signals.values(), np.ones(len(usable))])[usable]
    same = (types[candidate_set.candidates.values] == types[query_indices[candidate_set.query_indices]])[
        usable
    ]

    def compute_loss(weights):
        logits = values @ weights
        return np.logaddexp(0, logits).sum() - logits @ same, values.T @ (special.expit(logits) - same)

    weights = optimize.minimize(compute_loss, np.zeros(values.shape[1]), jac=True, method="L-BFGS-B").x
    print(dict(zip([*signals, "intercept"], weights.round(2).tolist(), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    options, log = parser.parse_args(), read_log()
    start, stop = (int(share * len(log)) for share in ((0.66, 0.8) if options.validation else (0.8, 1)))
    with tempfile.TemporaryDirectory() as store:
        model = trailvec.load(trailvec.train(log[:start], store=store, threads=options.threads).model_dir)
        query_indices = np.arange(1000, 3000) if options.validation else np.arange(1000)
        print_results(model, log[start:stop], query_indices)
        if options.validation:
            fit_weights(model, query_indices)


if __name__ == "__main__":
    main()

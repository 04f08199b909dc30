"""Synthetic purchase histories with known user preferences."""

from datetime import UTC, datetime, timedelta

import numpy as np

SEGMENT_COUNT = 8
ITEMS_PER_SEGMENT = 15
SMALL = {"task": "personal", "dim": 8, "epochs": 3, "threads": 1}
"""Settings for a quick fit of these histories."""


def generate_histories(users=400, seed=0):
    """Return a list of baskets for each of `users` users.

    User u buys the items t<s>-<n> of segment s = u % SEGMENT_COUNT, and one favourite of them in every
    basket. Each user also alternates between milk and bread, and buys exactly one kettle.
    """
    rng = np.random.default_rng(seed)
    histories = []
    for user in range(users):
        segment_items = [f"t{user % SEGMENT_COUNT}-{number}" for number in rng.permutation(ITEMS_PER_SEGMENT)]
        baskets = []
        for basket_index in range(rng.integers(3, 8)):
            staple = ("milk", "bread")[(user // 3 + basket_index) % 2]
            basket = {segment_items[0], *rng.choice(segment_items, 2).tolist(), staple}
            baskets.append(sorted(basket))
        baskets[rng.integers(len(baskets))].append(f"kettle-{user % 3}")
        histories.append(baskets)
    return histories


def to_log_rows(histories, seed=0):
    """Return the histories as log rows, with each user's orders spread over ten weeks."""
    rng = np.random.default_rng(seed)
    start = datetime(2025, 1, 6, tzinfo=UTC)
    rows = []
    for user, baskets in enumerate(histories):
        order_minutes = np.sort(rng.choice(70 * 1440, len(baskets), replace=False))
        for basket_index, minute in enumerate(order_minutes):
            time = start + timedelta(minutes=int(minute))
            rows += [
                {
                    "user_id": f"customer-{user}",
                    "order_id": f"{user}-{basket_index}",
                    "item_id": item,
                    "time": time,
                }
                for item in baskets[basket_index]
            ]
    return rows

"""Simulation of a seeded shop log of any size, with topics, order, Zipf popularity, bots and duplicates."""

from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trailvec.data.ragged import IntArray, compute_offsets

# A session tends to visit one topic's products from left to right, in one colour.
TOPICS = (
    "hiking boots, wool socks, gaiters, trekking poles, rain jacket, backpack, water bottle, head torch",
    "tent, groundsheet, sleeping bag, sleeping mat, camp stove, cook set, lantern, camp chair",
    "espresso machine, coffee grinder, tamper, milk jug, espresso cups, saucers, bean jar, knock box",
    "road bike, bike helmet, bike lights, bike lock, tyre pump, saddle bag, cycling jersey, bike gloves",
    "desk, office chair, monitor, monitor arm, keyboard, mouse, desk mat, desk lamp",
    "bed frame, mattress, fitted sheet, duvet, duvet cover, pillow, pillowcase, bedside table",
    "yoga mat, yoga block, yoga strap, bolster, leggings, sports top, foam roller, gym bag",
    "camera, zoom lens, lens filter, memory card, camera battery, tripod, camera strap, camera bag",
    "stand mixer, mixing bowl, whisk, kitchen scale, cake tin, cooling rack, piping bag, cake stand",
    "dog bed, dog blanket, dog bowl, dog collar, dog lead, dog harness, chew toy, dog brush",
    "plant pot, seed tray, trowel, garden gloves, watering can, hose, pruning shears, wheelbarrow",
    "guitar, guitar strings, tuner, capo, guitar strap, guitar cable, amplifier, guitar case",
)
COLOURS = ("Black", "Navy", "Green", "Red", "Grey", "Yellow")
BRANDS = ("Alder", "Birch", "Cedar", "Elm", "Fir", "Hazel", "Larch", "Maple", "Oak", "Pine", "Rowan", "Yew")
EVENT_TYPE_PROBABILITIES = {"view": 0.85, "add_to_cart": 0.09, "purchase": 0.04, "remove_from_cart": 0.02}
FIRST_DAY = date(2025, 3, 1)
PRODUCTS_PER_TOPIC = 8
COLLECTION_SIZE = PRODUCTS_PER_TOPIC * len(COLOURS)
"""A collection is one brand's products for one topic, in every colour."""
ROW_BATCH_SIZE = 1_000_000
BOT_EVENT_COUNT = 2500
DAY_MS = 86_400_000
_SCHEMA = pa.schema(
    {
        "user_id": pa.string(),
        "item_id": pa.string(),
        "event_time": pa.timestamp("ms", "UTC"),
        "event_type": pa.string(),
        "product_name": pa.string(),
    }
)
_ROW_GROUP_SIZE = 131_072
_EVENTS_PER_USER = 20
_MIN_USERS = 50
_ZIPF_EXPONENT = 0.9
_ROWS_PER_BOT_EVENT = 200
_ROWS_PER_DUPLICATE = 100
_BOT_INTERVAL_MS = 500
_MEAN_SESSION_LENGTH = 7
_EVENT_INTERVAL_RANGE_MS = (3000, 150_000)
_STRIDE_PROBABILITIES = {-1: 0.1, 0: 0.2, 1: 0.55, 2: 0.15}
"""How far an event moves through its topic's products."""
_SESSION_COLOUR_PROBABILITY = 0.7
_OFF_TOPIC_PROBABILITY = 0.08


def write_log(
    folder: Path, events: int = 200_000, items: int = 1152, days: int = 28, seed: int = 0
) -> list[Path]:
    """Write a simulated log as one unsorted Parquet file for each day from FIRST_DAY, and return their paths.

    Args:
        folder: The output directory, which is created if missing.
        events: The total number of rows.
        items: The size of the catalogue. A small log may not contain every item.
        days: The number of days.
        seed: Equal arguments give equal files.
    """
    output_directory = Path(folder)
    output_directory.mkdir(parents=True, exist_ok=True)
    simulator = _ShopSimulator(items, user_count=max(events // _EVENTS_PER_USER, _MIN_USERS))
    paths = []
    for day_index in range(days):
        day = FIRST_DAY + timedelta(day_index)
        row_count = events * (day_index + 1) // days - events * day_index // days
        rng = np.random.default_rng([seed, day_index])
        path = output_directory / f"{day}.parquet"
        with pq.ParquetWriter(path, _SCHEMA, use_dictionary=["event_type"]) as writer:
            for start in range(0, row_count, ROW_BATCH_SIZE):
                batch = simulator.generate_rows(rng, day, min(ROW_BATCH_SIZE, row_count - start))
                writer.write_table(batch, _ROW_GROUP_SIZE)
        paths.append(path)
    return paths


class _Events(NamedTuple):
    """Parallel arrays with one element for each event. Times are milliseconds since midnight."""

    user_indices: IntArray
    item_indices: IntArray
    times: IntArray


class _ShopSimulator:
    """A catalogue of item_count items in collections, and the traffic of user_count users on it."""

    def __init__(self, item_count: int, user_count: int) -> None:
        self.item_count = item_count
        self.user_count = user_count
        collection_indices, positions = np.divmod(np.arange(item_count), COLLECTION_SIZE)
        brand_indices, topic_indices = np.divmod(collection_indices, len(TOPICS))
        colour_indices, product_indices = np.divmod(positions, PRODUCTS_PER_TOPIC)
        product_names = pa.array([name for topic in TOPICS for name in topic.split(", ")])
        brand_names = pa.array(map(_get_brand_name, range(brand_indices[-1] + 1)))
        self.item_ids = _format_ids("SKU-", np.arange(item_count))
        self.labels = pc.binary_join_element_wise(
            pa.array(COLOURS).take(colour_indices),
            product_names.take(topic_indices * PRODUCTS_PER_TOPIC + product_indices),
            "by",
            brand_names.take(brand_indices),
            " ",
        )
        collection_count = collection_indices[-1] + 1
        self.cumulative_popularity = np.cumsum(np.arange(1, collection_count + 1) ** -_ZIPF_EXPONENT)

    def generate_rows(self, rng: np.random.Generator, day: date, row_count: int) -> pa.Table:
        """Return row_count shuffled rows of one day: sessions, bots and duplicates."""
        bot_count = 0
        if row_count > 4 * BOT_EVENT_COUNT:
            bot_count = int(row_count / _ROWS_PER_BOT_EVENT / BOT_EVENT_COUNT + rng.random())
        duplicate_count = row_count // _ROWS_PER_DUPLICATE
        parts = [self._generate_sessions(rng, row_count - duplicate_count - bot_count * BOT_EVENT_COUNT)]
        parts += [self._generate_bot(rng) for _ in range(bot_count)]
        user_indices, item_indices, times = (np.concatenate(column) for column in zip(*parts, strict=True))
        probabilities = list(EVENT_TYPE_PROBABILITIES.values())
        event_type_codes = rng.choice(len(probabilities), len(times), p=probabilities)
        # The modulo repeats the first duplicate_count events.
        order = rng.permutation(row_count) % len(times)
        columns = [
            _format_ids("u", user_indices[order]),
            self.item_ids.take(item_indices[order]),
            np.datetime64(day, "ms") + times[order],
            pa.array(list(EVENT_TYPE_PROBABILITIES)).take(event_type_codes[order]),
            self.labels.take(item_indices[order]),
        ]
        return pa.table(columns, schema=_SCHEMA)

    def _generate_sessions(self, rng: np.random.Generator, event_count: int) -> _Events:
        """Return event_count events in sessions, each of which mostly stays in one collection."""
        lengths = rng.geometric(1 / _MEAN_SESSION_LENGTH, event_count)
        session_count = int(np.searchsorted(np.cumsum(lengths), event_count)) + 1
        session_indices = np.repeat(np.arange(session_count), lengths[:session_count])[:event_count]
        first_positions = compute_offsets(lengths[:session_count])[session_indices]

        strides = rng.choice(list(_STRIDE_PROBABILITIES), event_count, p=list(_STRIDE_PROBABILITIES.values()))
        first_products = rng.integers(PRODUCTS_PER_TOPIC // 2, size=session_count)[session_indices]
        products = (first_products + _sum_within_sessions(strides, first_positions)) % PRODUCTS_PER_TOPIC

        has_session_colour = rng.random(event_count) < _SESSION_COLOUR_PROBABILITY
        session_colours = _sample_colours(rng, session_count)[session_indices]
        colours = np.where(has_session_colour, session_colours, _sample_colours(rng, event_count))

        collections = self._sample_collections(rng, session_count)[session_indices]
        off_topic_positions = np.flatnonzero(rng.random(event_count) < _OFF_TOPIC_PROBABILITY)
        collections[off_topic_positions] = self._sample_collections(rng, len(off_topic_positions))
        item_indices = (
            collections * COLLECTION_SIZE + colours * PRODUCTS_PER_TOPIC + products
        ) % self.item_count

        intervals_ms = rng.integers(*_EVENT_INTERVAL_RANGE_MS, event_count)
        elapsed_ms = _sum_within_sessions(intervals_ms, first_positions)
        start_times = rng.integers(DAY_MS - int(elapsed_ms.max()), size=session_count)
        user_indices = rng.integers(self.user_count, size=session_count)
        return _Events(user_indices[session_indices], item_indices, start_times[session_indices] + elapsed_ms)

    def _generate_bot(self, rng: np.random.Generator) -> _Events:
        """Return one burst of events on uniformly random items, from a user outside the ordinary ones."""
        user_indices = np.full(BOT_EVENT_COUNT, self.user_count + rng.integers(self.user_count))
        start_time = rng.integers(DAY_MS - BOT_EVENT_COUNT * _BOT_INTERVAL_MS)
        times = start_time + np.arange(BOT_EVENT_COUNT) * _BOT_INTERVAL_MS
        return _Events(user_indices, rng.integers(self.item_count, size=BOT_EVENT_COUNT), times)

    def _sample_collections(self, rng: np.random.Generator, count: int) -> IntArray:
        quantiles = rng.random(count) * self.cumulative_popularity[-1]
        collection_indices: IntArray = np.searchsorted(self.cumulative_popularity, quantiles)
        return collection_indices


def _sample_colours(rng: np.random.Generator, count: int) -> IntArray:
    """Return count indices into COLOURS, skewed towards the first."""
    return (len(COLOURS) * rng.random(count) ** 2).astype(np.int64)


def _sum_within_sessions(increments: IntArray, first_positions: IntArray) -> IntArray:
    """Return the cumulative sum of increments, restarting from 0 at the first event of each session."""
    totals = np.cumsum(increments)
    session_totals: IntArray = totals - totals[first_positions]
    return session_totals


def _get_brand_name(brand_index: int) -> str:
    """Return a name from BRANDS, with a numeric suffix once those run out."""
    cycle, name_index = divmod(brand_index, len(BRANDS))
    return f"{BRANDS[name_index]} {cycle}" if cycle else BRANDS[name_index]


def _format_ids(prefix: str, numbers: IntArray) -> pa.Array:
    digits = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 7, "0")
    return pc.binary_join_element_wise(prefix, digits, "")

"""Transforms of a log: corruptions that the gate must reject, and valid changes that must pass.

A transform takes and returns a polars frame with the columns item and time, and user or session or both.
A function here either is a transform, with the single parameter `rows`, or returns one.
"""

from datetime import timedelta

import numpy as np
import polars as pl

POPULAR_ITEM_COUNT = 50
"""The most frequent items, with which injected bots pair their item."""
BOT_PERIOD_SECONDS = 80_000
"""The part of the last day over which the bots' sessions start."""


def on_days(days, transform):
    """Return a transform that applies `transform` to the rows of `days` only."""
    days = list(days)

    def transform_days(rows):
        is_selected = pl.col("time").dt.date().is_in(days)
        return pl.concat([rows.filter(~is_selected), transform(rows.filter(is_selected))])

    return transform_days


def get_session_column(rows):
    """Return the name of the column that determines the sessions of `rows`."""
    return "session" if "session" in rows.columns else "user"


def list_identity_columns(rows):
    """Return those of the columns user and session that `rows` has."""
    return [name for name in ("user", "session") if name in rows.columns]


def list_items_by_frequency(rows):
    """Return the distinct item ids of `rows`, most frequent first."""
    return rows["item"].value_counts().sort("count", "item", descending=True)["item"]


def select_users(rows, fraction):
    """Return a mask of the rows of `fraction` of the users. Anonymous rows are selected by session."""
    return pl.coalesce(list_identity_columns(rows)).hash(7) % 1000 < 1000 * fraction


def copy_users(rows, fraction, suffix):
    """Return the rows of `fraction` of the users, with `suffix` appended to their user and session ids."""
    selected_rows = rows.filter(select_users(rows, fraction))
    return selected_rows.with_columns(pl.col(name) + suffix for name in list_identity_columns(rows))


def rewrite_ids(fraction, new_id):
    """Return a transform that logs the expression `new_id` as the item, for `fraction` of the users."""
    return lambda rows: rows.with_columns(
        item=pl.when(select_users(rows, fraction)).then(new_id).otherwise("item")
    )


# Corruptions


def shuffle_column(column, fraction=1.0):
    """Return a transform that permutes the values of `column` among `fraction` of the rows."""

    def transform_rows(rows):
        rng, order = np.random.default_rng(len(rows)), np.arange(len(rows))
        moved_rows = np.flatnonzero(rng.random(len(rows)) < fraction)
        order[moved_rows] = rng.permutation(moved_rows)
        return rows.with_columns(rows[column].gather(order))

    return transform_rows


def shuffle_sessions(rows):
    """Assign each row to a random session."""
    return shuffle_column(get_session_column(rows))(rows)


def merge_users(rows):
    """Give all rows the same user and session id."""
    return rows.with_columns(pl.lit("everyone").alias(name) for name in list_identity_columns(rows))


def swap_ids(rows):
    """Give every item another's id, as after a wrong join. Sessions remain consistent with each other."""
    item_ids = rows["item"].unique().sort()
    return rows.with_columns(pl.col("item").replace(item_ids, item_ids.shuffle(0)))


def use_foreign_ids(rows):
    """Add a prefix to every item id."""
    return rows.with_columns(item="other-" + pl.col("item"))


def drop_all_rows(rows):
    """Return an empty frame."""
    return rows.clear()


def truncate_rows(rows, divisor=4):
    """Keep the earliest `len(rows) // divisor` rows."""
    return rows.sort("time").head(len(rows) // divisor)


def duplicate_rows(rows):
    """Log every row twice."""
    return pl.concat([rows, rows])


def add_to_every_session(item_id):
    """Return a transform that adds `item_id` at the start of every session, as a tracking error would."""

    def transform_rows(rows):
        first_rows = rows.sort("time").unique(get_session_column(rows), keep="first", maintain_order=True)
        return pl.concat([rows, first_rows.with_columns(item=pl.lit(item_id))])

    return transform_rows


def inject_bots(item_id, session_count, session_length, user_count=None):
    """Return a transform that adds sessions on the last day, which alternate popular items with `item_id`.

    Args:
        item_id: The item that the bots promote.
        session_count: The number of sessions to add.
        session_length: The number of events in each, two seconds apart.
        user_count: The number of bot accounts. By default each session has its own.
    """

    def transform_rows(rows):
        popular_items = list_items_by_frequency(rows)[:POPULAR_ITEM_COUNT]
        positions = np.tile(np.arange(session_length), session_count)
        sessions = np.repeat(np.arange(session_count), session_length)
        items = popular_items.gather(
            np.random.default_rng(0).integers(len(popular_items), size=len(positions))
        )
        midnight = rows["time"].max().replace(hour=0, minute=0, second=0, microsecond=0)
        offsets = sessions * (BOT_PERIOD_SECONDS // session_count) + positions * 2
        times = [midnight + timedelta(seconds=offset) for offset in offsets.tolist()]
        columns = {
            "item": items.scatter(np.flatnonzero(positions % 2), item_id),
            "time": pl.Series(times, dtype=rows["time"].dtype),
            "user": [f"bot-{session % (user_count or session_count)}" for session in sessions],
            "session": [f"bot-{session}" for session in sessions],
        }
        return pl.concat([rows, pl.DataFrame(columns).select(rows.columns)])

    return transform_rows


def use_variant_ids(fraction):
    """Return a transform that logs one of three unrelated ids for each item, for `fraction` of the users."""
    variant_id = (pl.col("item").hash(0) % 10**12) * 3 + pl.col("time").hash(0) % 3
    return rewrite_ids(fraction, variant_id.cast(pl.String))


def use_lowercase_ids(fraction):
    """Return a transform that logs item ids in lower case for `fraction` of the users."""
    return rewrite_ids(fraction, pl.col("item").str.to_lowercase())


def truncate_ids(fraction, removed_characters=1):
    """Return a transform that drops the last `removed_characters` of item ids for `fraction` of the users."""
    return rewrite_ids(fraction, pl.col("item").str.head(-removed_characters))


def drop_platform(fraction):
    """Return a transform that drops the events of `fraction` of the users."""
    return lambda rows: rows.filter(~select_users(rows, fraction))


# Valid changes


def launch_items(item_count):
    """Return a transform that moves half of the events to `item_count` new items."""

    def transform_rows(rows):
        is_moved = pl.Series(np.random.default_rng(len(rows)).random(len(rows)) < 0.5)
        new_id = "new-" + (pl.col("item").hash(0) % item_count).cast(pl.String)
        rows = rows.with_columns(item=pl.when(is_moved).then(new_id).otherwise("item"))
        return rows.unique(maintain_order=True)

    return transform_rows


def launch_category(fraction, item_count=20):
    """Return a transform that moves all events of `fraction` of the users to `item_count` new items."""
    rewrite = rewrite_ids(fraction, "new-" + (pl.col("item").hash(0) % item_count).cast(pl.String))
    return lambda rows: rewrite(rows).unique(maintain_order=True)


def multiply_users(factor):
    """Return a transform that copies every user until there are `factor` times as many."""
    return lambda rows: pl.concat([rows, *(copy_users(rows, 1, f"-{copy}") for copy in range(1, factor))])


def add_country(fraction, has_own_ids=True):
    """Return a transform in which new users add `fraction` of the traffic, on new items if `has_own_ids`."""

    def transform_rows(rows):
        added_rows, item_suffix = copy_users(rows, fraction, "-de"), "-de" if has_own_ids else ""
        return pl.concat([rows, added_rows.with_columns(item=pl.col("item") + item_suffix)])

    return transform_rows


def add_flash_sale(fraction, item_count=20):
    """Return a transform in which new users add `fraction` of the traffic, half on `item_count` top items."""

    def transform_rows(rows):
        added_rows, rng = copy_users(rows, fraction, "-sale"), np.random.default_rng(0)
        sale_items = list_items_by_frequency(rows).gather(rng.integers(item_count, size=len(added_rows)))
        is_on_sale = pl.Series(rng.random(len(added_rows)) < 0.5)
        added_rows = added_rows.with_columns(item=pl.when(is_on_sale).then(sale_items).otherwise("item"))
        return pl.concat([rows, added_rows.unique(maintain_order=True)])

    return transform_rows


def advance_clocks(fraction, days):
    """Return a transform that dates the events of `fraction` of the users `days` ahead."""
    time = pl.col("time")
    return lambda rows: rows.with_columns(
        time=pl.when(select_users(rows, fraction)).then(time + timedelta(days)).otherwise(time)
    )


def add_future_rows(row_count, days):
    """Return a transform that adds copies of the newest `row_count` rows, dated `days` ahead."""

    def transform_rows(rows):
        future_rows = rows.sort("time").tail(row_count).with_columns(pl.col("time") + timedelta(days))
        return pl.concat([rows, future_rows])

    return transform_rows


# Logs without times


def remove_times(rows):
    """Return the columns session and item, with sessions in the order of their first events."""
    rows = rows.sort("time")
    if "session" not in rows.columns:
        rows = rows.with_columns(session=pl.col("user") + pl.col("time").dt.strftime("-%F"))
    return rows.sort(pl.col("time").min().over("session"), "session", "time").select("session", "item")


def reorder_sessions(rows):
    """Permute whole sessions, which is a valid change."""
    return rows.sort(pl.col("session").hash(1), maintain_order=True)


def sort_within_sessions(rows):
    """Sort each session's events by item id."""
    return rows.sort(pl.int_range(pl.len()).min().over("session"), "item")


def reverse_within_sessions(rows):
    """Reverse the order of each session's events."""
    position = pl.int_range(pl.len())
    return rows.sort(position.min().over("session"), -position)

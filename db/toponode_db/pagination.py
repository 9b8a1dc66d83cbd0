"""Keyset pagination by descending ID, and filters that stay fast in a table of a million rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, func, select

from toponode_db.backends.expressions import has_planner_statistics
from toponode_db.sql_expressions import build_id_filter, suppress_index

MAX_TOTAL_COUNT = 2000  # A page's total is counted up to this number of rows.
# On SQLite, a filter that matches fewer rows is resolved through its own index.
MAX_INDEX_LOOKUP_ROWS = 20_000

type Condition = ColumnElement[bool]


@dataclass(frozen=True)
class PageCursor:
    """Selects one page of at most `limit` rows. Without `before` or `after`, it is the newest."""

    limit: int
    before: int | None = None  # Selects the rows whose IDs are immediately below this ID.
    after: int | None = None  # Selects the rows whose IDs are immediately above this ID.


@dataclass(frozen=True, kw_only=True)
class Page[Item]:
    """One page of items, newest first, with the cursor values of the adjacent pages."""

    items: Sequence[Item]
    total: int  # The number of matching rows on all pages, capped at `MAX_TOTAL_COUNT`.
    newer: int | None  # The value of `after` for the next newer page, if there is one.
    older: int | None  # The value of `before` for the next older page, if there is one.

    def with_items[Other](self, items: Sequence[Other]) -> Page[Other]:
        """Return a copy that contains `items`, which are usually the records for a page of IDs."""
        return Page(items=items, total=self.total, newer=self.newer, older=self.older)


class _MatchingIds:
    """Reads ranges of the IDs that match a filter.

    A filter may have to scan the whole table. The IDs that are fetched for the capped count are
    therefore reused, and a keyset query runs only for a range that extends beyond them.
    """

    def __init__(
        self, connection: Connection, id_column: ColumnElement[int], conditions: Sequence[Condition]
    ) -> None:
        self._connection = connection
        self._id_column = id_column
        self._query = select(id_column).where(*conditions)
        self.newest_ids = self._fetch_ids(self._query.order_by(id_column.desc()), MAX_TOTAL_COUNT)
        self._has_all_ids = len(self.newest_ids) < MAX_TOTAL_COUNT

    def load_older(self, before: int | None, limit: int) -> list[int]:
        """Return the `limit` highest IDs below `before`, or overall if it is None, descending."""
        ids = [row_id for row_id in self.newest_ids if before is None or row_id < before]
        if self._has_all_ids or len(ids) >= limit:
            return ids[:limit]
        query = self._query if before is None else self._query.where(self._id_column < before)
        return self._fetch_ids(query.order_by(self._id_column.desc()), limit)

    def load_newer(self, after: int, limit: int) -> list[int]:
        """Return the `limit` lowest IDs above `after`, in descending order."""
        if self._has_all_ids or after >= self.newest_ids[-1]:
            return [row_id for row_id in self.newest_ids if row_id > after][-limit:]
        query = self._query.where(self._id_column > after).order_by(self._id_column)
        return self._fetch_ids(query, limit)[::-1]

    def load_page(self, cursor: PageCursor) -> list[int]:
        """Return the IDs that `cursor` selects, in descending order."""
        if not cursor.after:
            return self.load_older(cursor.before, cursor.limit)
        ids = self.load_newer(cursor.after, cursor.limit)
        # A partial page has reached the newest row, so show the full first page instead.
        return ids if len(ids) == cursor.limit else self.load_older(None, cursor.limit)

    def has_newer(self, row_id: int) -> bool:
        """Return True if an ID above `row_id` matches."""
        return bool(self.newest_ids) and self.newest_ids[0] > row_id

    def _fetch_ids(self, query: Select[int], limit: int) -> list[int]:
        return list(self._connection.scalars(query.limit(limit)).all())


def load_id_page(
    connection: Connection,
    id_column: ColumnElement[int],
    conditions: Sequence[Condition],
    cursor: PageCursor,
) -> Page[int]:
    """Return the page that `cursor` selects from the IDs of the rows that meet `conditions`."""
    matches = _MatchingIds(connection, id_column, conditions)
    ids = matches.load_page(cursor)
    if ids:
        upper_id = ids[0]
    elif cursor.before:
        upper_id = cursor.before - 1  # An empty page past the end still links to the newer rows.
    else:
        upper_id = 0
    return Page(
        items=ids,
        total=len(matches.newest_ids),
        newer=upper_id if upper_id and matches.has_newer(upper_id) else None,
        older=ids[-1] if ids and matches.load_older(ids[-1], 1) else None,
    )


def choose_filter_strategy(
    connection: Connection,
    id_column: ColumnElement[int],
    indexed_ids: Select[Any],
    scan_condition: Condition,
) -> Condition:
    """Return the faster of two equivalent forms of a filter, by counting its matches.

    `indexed_ids` selects the matching IDs through an index, which is faster for few matches.
    `scan_condition` tests each row in ID order, which fills a page sooner if many rows match.
    """
    indexed_ids = indexed_ids.correlate(None)
    # A planner with statistics chooses well by itself, unless the matches are very few.
    scan_threshold = (
        MAX_TOTAL_COUNT + 1 if has_planner_statistics(connection) else MAX_INDEX_LOOKUP_ROWS
    )
    capped_ids = indexed_ids.limit(scan_threshold)
    count_query = select(func.count()).select_from(capped_ids.subquery())
    match_count = connection.execute(count_query).scalar_one()
    if match_count == scan_threshold:
        return scan_condition
    if match_count > MAX_TOTAL_COUNT:
        return id_column.in_(indexed_ids)
    # Pass the IDs themselves. PostgreSQL overestimates the matches of two common values that
    # never occur in the same row.
    return build_id_filter(id_column, connection.scalars(capped_ids).all())


def build_column_filter(
    connection: Connection,
    column: ColumnElement[Any],
    build_condition: Callable[[ColumnElement[Any]], Condition],
) -> Condition:
    """Return `build_condition(column)` in the form that is faster for its number of matches.

    `column` must be an indexed column of a table.
    """
    id_column = column.table.c.id
    indexed_ids = select(id_column).where(build_condition(column))
    return choose_filter_strategy(
        connection, id_column, indexed_ids, build_condition(suppress_index(column))
    )

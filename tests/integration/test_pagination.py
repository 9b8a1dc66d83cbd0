"""Tests keyset pagination with page sizes below and above `MAX_TOTAL_COUNT`."""

import pytest

from tests.support.queue import add_job
from toponode_db import pagination, schema
from toponode_db.pagination import PageCursor, load_id_page
from toponode_db.stats import refusals

COUNT_CAP = 5
ROW_COUNT = 12
ALL_IDS = list(range(ROW_COUNT, 0, -1))


def add_refusals(database, row_count):
    keys = [
        refusals.RefusalKey("sender", f"AE{index}", "", "unknown") for index in range(row_count)
    ]
    refusals.add_counts(database, dict.fromkeys(keys, 1))


def load_page(database, cursor):
    with database.read() as connection:
        return load_id_page(connection, schema.refusals.c.id, [], cursor)


@pytest.fixture
def reduced_count_cap(monkeypatch):
    monkeypatch.setattr(pagination, "MAX_TOTAL_COUNT", COUNT_CAP)


@pytest.mark.both_databases
def test_page_has_requested_size_below_and_above_count_cap(database, reduced_count_cap):
    add_refusals(database, ROW_COUNT)

    for limit in (COUNT_CAP - 1, COUNT_CAP, COUNT_CAP + 1, ROW_COUNT, ROW_COUNT + 1):
        page = load_page(database, PageCursor(limit))

        assert page.items == ALL_IDS[:limit]
        assert page.total == COUNT_CAP
        assert page.newer is None
        assert page.older == (ALL_IDS[limit - 1] if limit < ROW_COUNT else None)


@pytest.mark.parametrize("limit", [1, 3, COUNT_CAP + 1])
def test_page_cursors_visit_every_row_in_both_directions(database, reduced_count_cap, limit):
    add_refusals(database, ROW_COUNT)

    pages = [load_page(database, PageCursor(limit))]
    while pages[-1].older:
        pages.append(load_page(database, PageCursor(limit, before=pages[-1].older)))
    newer_pages = [load_page(database, PageCursor(limit, after=page.newer)) for page in pages[1:]]

    assert [row_id for page in pages for row_id in page.items] == ALL_IDS
    assert newer_pages == pages[:-1]


def test_page_past_oldest_row_is_empty_with_cursor_to_newer_rows(database):
    add_refusals(database, ROW_COUNT)
    with database.write() as transaction:
        transaction.connection.execute(schema.refusals.delete().where(schema.refusals.c.id < 4))

    page = load_page(database, PageCursor(3, before=4))

    assert page.items == []
    assert page.older is None
    assert load_page(database, PageCursor(3, after=page.newer)).items == [6, 5, 4]


def test_queue_list_accepts_limit_above_count_cap(node, reduced_count_cap):
    job_ids = [add_job(node.database) for _ in range(COUNT_CAP + 2)]

    listed_jobs = node.run_json_command("queue", "list", "--limit", COUNT_CAP + 1)

    assert [job["id"] for job in listed_jobs] == job_ids[1:]

"""The queue's decisions, as pure functions of typed rows.

Nothing here reads a database or a clock. `toponode_db.queue` loads the rows, calls these
functions, and applies their decisions in the same transaction.
"""

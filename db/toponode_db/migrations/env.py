"""Alembic's entry point. Migrations run in the caller's transaction, so they apply atomically."""

from alembic import context

from toponode_db.schema import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    render_as_batch=True,
)
context.run_migrations()

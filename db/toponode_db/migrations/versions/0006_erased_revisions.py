"""The last revision number of each erased study."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    """Create the table `erased_revisions`."""
    op.create_table(
        "erased_revisions",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("study_digest", sa.Text, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_erased_revisions"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_erased_revisions_study_digest", "erased_revisions", ["study_digest"])

"""What running nodes say of themselves, and when the audit chain was last verified."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _table(
        "pulses",
        sa.UniqueConstraint("node", name="uq_pulses_node"),
        node=sa.Text,
        roles=sa.JSON,
        problems=sa.JSON,
        at=sa.DateTime,
    )
    _table(
        "verifications",
        sa.Column("problem", sa.Text),
        at=sa.DateTime,
        events=sa.BigInteger,
        head=sa.Text,
    )


def _table(name: str, *parts: Any, **required: Any) -> None:
    op.create_table(
        name,
        sa.Column("id", ID, nullable=False),
        *(sa.Column(key, kind, nullable=False) for key, kind in required.items()),
        *parts,
        sa.PrimaryKeyConstraint("id", name=f"pk_{name}"),
        sqlite_autoincrement=True,
    )

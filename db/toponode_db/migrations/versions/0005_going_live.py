"""The site's key, opt-outs, the forwarding of the audit trail, and de-identified reports."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("report_sets", sa.Column("pseudonyms", sa.JSON))
    op.add_column("deliveries", sa.Column("barred", sa.Boolean))
    op.execute(
        "UPDATE deliveries SET barred = true "
        "WHERE state = 'withheld' AND reason_code IN ('unvalidated', 'no_patient_id')"
    )
    _table("site_keys", secret=sa.LargeBinary)
    _table("opt_outs", patient=sa.Text, issuer=sa.Text)
    op.create_index("ix_opt_outs_patient", "opt_outs", ["patient"])
    _table("cursors", event_id=ID)


def _table(name: str, **required: Any) -> None:
    op.create_table(
        name,
        sa.Column("id", ID, nullable=False),
        *(sa.Column(key, kind, nullable=False) for key, kind in required.items()),
        sa.PrimaryKeyConstraint("id", name=f"pk_{name}"),
        sqlite_autoincrement=True,
    )

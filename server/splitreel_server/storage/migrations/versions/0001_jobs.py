"""The jobs table."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("dtype", sa.Text),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("created_at", sa.Float, nullable=False),
        sa.Column("idempotency_key", sa.Text, unique=True),
        sa.Column("body_digest", sa.Text),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("saved_steps", sa.Integer, nullable=False),
        sa.Column("finished_at", sa.Float, index=True),
        sa.Column("error", sa.JSON),
        sa.Column("stats", sa.JSON),
        sa.Column("webhook_due", sa.Float, index=True),
        sa.Column("webhook_tries", sa.Integer, nullable=False),
    )

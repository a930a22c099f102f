"""Each job's owner."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("owner", sa.Text, nullable=False, server_default="default"))
    op.create_index("ix_jobs_owner_id", "jobs", ["owner", "id"])

"""What the client sent, when a rewriter made the request's prompt."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("sent_prompt", sa.Text))

"""Owners, the client's own fields, checksums, text to search, and the web page's sessions."""

import secrets

import sqlalchemy as sa
from alembic import op

from splitreel_server.storage.rows import CHECKED_COLUMNS, row_checksum, searchable

revision = "0003"
down_revision = "0002"

# The fingerprints of the demos that came before this migration. The dense one is also in use under other names.
SPARSE_DEMO = "94919ce593b426e1b24e6323a10d72fa9ece8862"
DENSE_DEMO = "8fcf66a53b6556b89f5b63ec3c9ea35381192ed4"
PROMPT = "coalesce(sent_prompt, CASE WHEN json_valid(request) THEN json_extract(request, '$.prompt') END)"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("owner", sa.Text, nullable=False, server_default="default"))
    for name in ("demo_variant", "user", "metadata", "file_checksums", "checksum", "search_text"):
        op.add_column("jobs", sa.Column(name, sa.Text))
    op.create_index("ix_jobs_owner_id", "jobs", ["owner", "id"])
    _fill_new_columns(op.get_bind())

    op.create_table(
        "sessions",
        sa.Column("token_digest", sa.Text, primary_key=True),
        sa.Column("key_digest", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Float, nullable=False, index=True),
    )
    op.bulk_insert(op.create_table("installation", sa.Column("id", sa.Text)), [{"id": secrets.token_hex(16)}])


def _fill_new_columns(connection: sa.Connection) -> None:
    is_demo = "fingerprint = ? OR (fingerprint = ? AND model = 'demo')"
    connection.exec_driver_sql(f"UPDATE jobs SET demo_variant = 'plain' WHERE {is_demo}", (SPARSE_DEMO, DENSE_DEMO))
    query = f"SELECT rowid, fingerprint, {PROMPT} AS prompt, {', '.join(CHECKED_COLUMNS)} FROM jobs"
    changes = [
        (row_checksum(dict(row)), searchable(str(row["prompt"])), row["rowid"])
        for row in connection.exec_driver_sql(query).mappings()
    ]
    if changes:
        connection.exec_driver_sql("UPDATE jobs SET checksum = ?, search_text = ? WHERE rowid = ?", changes)

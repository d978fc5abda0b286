"""No table changes. `report_timeline` is replaced, so that it names whoever undid a false positive."""

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    pass

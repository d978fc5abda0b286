"""The ledger as statements, for people and for spreadsheets."""

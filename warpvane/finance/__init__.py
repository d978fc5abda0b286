"""Cost statements and capacity plans, both read from the ledger."""

"""What the other packages exchange: events, incidents, ledger rows and the store protocol."""

"""The stored ledger: booking, closing, repricing and reading it."""

"""One cluster's log in; incidents and ledger rows out. A pure function of the log and the settings."""

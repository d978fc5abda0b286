"""Users' own rules: an expression in the settings, or a detector in a package of theirs."""

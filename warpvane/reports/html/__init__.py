"""`analyze --html`: one page that needs no network and no script."""

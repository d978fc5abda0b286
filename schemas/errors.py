"""The error that every command reports as one line and exit status 2."""


class UserError(Exception):
    """Something the operator can put right. The message names the cause and holds no secret."""

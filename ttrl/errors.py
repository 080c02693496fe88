class UserError(Exception):
    """A problem that the user can fix. The commands print it without a traceback."""

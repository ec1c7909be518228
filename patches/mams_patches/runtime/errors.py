"""The error for mistakes that a user can mend."""


class UserError(Exception):
    """Its message is one line that names the cause and the cure. The command line prints it and exits with 2."""

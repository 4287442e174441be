"""The one exception for mistakes that a user can mend."""


class HeadwiseError(ValueError):
    """Bad input, options or files. The message is one line that names the cause."""

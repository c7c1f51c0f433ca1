"""What dspark raises."""


class Error(Exception):
    """The base of every dspark error."""


class InvalidArgument(Error, ValueError):
    """An argument, or a file that one names, is wrong."""


class Unsupported(InvalidArgument):
    """A well-formed model or option needs something that dspark does not implement."""

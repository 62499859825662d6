"""The exception for invalid user input."""


class InputError(ValueError):
    """An invalid input file, directory or option. Commands print its message without a traceback."""

"""The error that users can act on."""


class InputError(Exception):
    """Bad arguments or input. The message is one line that names the cause."""

"""The failures that the product reports on purpose."""


class UserError(ValueError):
    """Bad input. The message is one line that names the cause, shown without a traceback."""


class DamagedFileError(UserError):
    """A stored file that was cut short or overwritten."""


class OutOfMemoryError(UserError):
    """Of the machine or the GPU."""


class DivergedError(ArithmeticError):
    """Training reached a loss or a parameter that is not finite."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)

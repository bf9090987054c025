"""Errors that users are expected to meet. They print as a cause and a remedy, not a traceback."""

from robolearn.core.redaction import redact

ERROR_PREFIX, REMEDY_PREFIX = "error: ", "  fix: "


class RobolearnError(Exception):
    """Something went wrong while running."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = redact(cause), redact(remedy)
        super().__init__(f"{self.cause}. {self.remedy}.")


class InputError(RobolearnError):
    """A flag, file, spec or message is wrong, or something that it names is not there."""

    exit_code = 2


class SettingsError(InputError):
    """The settings themselves are invalid, so waiting or retrying cannot help."""


class Fault(RobolearnError):
    """Raised by a robot that cannot continue for now. It is stopped until the user gives `arm`."""


class NewerFormatError(InputError):
    """A later release wrote this file. It is not damaged, so it must not be repaired or moved."""

    def __init__(self, name: object, found: object, known: int) -> None:
        cause = f"{name} has format {found}, and this robolearn reads format {known}"
        super().__init__(cause, "Upgrade robolearn")


def describe(error: BaseException) -> str:
    """Summarise an exception from third-party code in one clause, without credentials."""
    return redact(f"{type(error).__name__}: {error}".rstrip(". "))

import logging
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


# PEFT imports the first two, which warn of optional kernels; the others note token ids that do not matter here.
NOISY_LOGGERS = ("bitsandbytes", "kernels", "transformers.trainer_utils", "transformers.configuration_utils")


class UserError(Exception):
    """A problem that the user can fix. The commands print it without a traceback."""


class NotFinite(UserError):
    """The model gave NaN or infinity, so nothing that follows from it can be trusted."""


class CannotWork(UserError):
    """Going on with these settings would be of no use, so there is nothing to resume."""


def printable(text: str) -> str:
    """With the characters that would drive a terminal spelled out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def terminal_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    return handler

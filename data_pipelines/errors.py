"""The exceptions that commands print without a traceback."""


class UserError(Exception):
    """A problem that the user can fix, such as a missing file or an invalid setting.

    The message says what is wrong and how to fix it. Commands print it without a traceback.
    """


class PhotoError(UserError):
    """One image or video, or its boxes, cannot be used, as when the file is corrupt.

    Other images are not affected, so a caller may catch this error and continue.
    """


class UnreadableImageError(PhotoError):
    """An image is missing, or the system failed to read it. Its content is unknown."""


class MissingFieldError(UserError):
    """The data lacks a field that a method requires. `compare` and `ablate` skip that method."""


class StoppedBySignal(KeyboardInterrupt):
    """A signal stopped the work cleanly, and it can be resumed.

    Attributes:
        signal: The number of the signal.
    """

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal

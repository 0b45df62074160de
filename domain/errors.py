"""Every exception that sendledger raises to its callers."""


class SendledgerError(Exception):
    """The base class of all sendledger exceptions."""


class InvalidInput(SendledgerError, ValueError):
    """The caller's input was rejected, and nothing was recorded."""


class InvalidMessage(InvalidInput):
    """A message is malformed, over a limit, or needs something that its channel lacks."""


class InvalidConfig(InvalidInput):
    """A setting is missing, misspelt or out of range."""


class KeyReused(InvalidInput):
    """An idempotency key is already used by the message `id`, which has different content."""

    def __init__(self, key: str | None, id: str) -> None:
        super().__init__(key, id)
        self.id = id

    def __str__(self) -> str:
        return "the key {!r} was already used for other content, in message {}".format(*self.args)


class NotFound(InvalidInput, LookupError):
    """No message has that id or key."""


class MessageErased(NotFound):
    """The message was erased or pruned. Only its tombstone remains."""


class IllegalMove(SendledgerError):
    """The message's current state does not allow the operation. Nothing was appended."""


class StepError(SendledgerError):
    """The step `name` failed with `error`. The run that called its function has the exception as `__cause__`."""

    def __init__(self, name: str, error: str) -> None:
        super().__init__(name, error)
        self.name, self.error = name, error

    def __str__(self) -> str:
        return "the step {!r} failed: {}".format(*self.args)


class QuestionChanged(SendledgerError):
    """A rerun reworded a question that an earlier run may have acted on, and the new wording got another answer."""

    def __str__(self) -> str:
        return "the question {!r} was answered {!r} in an earlier run, and differently after a rerun changed it".format(
            *self.args
        )


class IncompleteStream(SendledgerError):
    """A model SDK's stream ended without its final event, so its text may be truncated."""


class NotRunning(SendledgerError, RuntimeError):
    """The call requires a running engine: make it inside `async with messages:`."""


class StoreError(SendledgerError):
    """A database operation failed."""


class StoreUnavailable(StoreError):
    """The database is full, locked, damaged or unreachable. Nothing was written."""


class WriteUncertain(StoreError):
    """The commit of `id` has an unknown outcome. Retry with the same key, which is idempotent."""

    def __init__(self, id: str, cause: str) -> None:
        super().__init__(id, cause)
        self.id = id

    def __str__(self) -> str:
        return "cannot tell whether {} was recorded: {}".format(*self.args)


class IncompatibleStore(StoreError):
    """The database has a newer format, or is not a sendledger database. It was not modified."""


class UnreadableStream(StoreError):
    """One stream's events cannot be decoded or folded."""

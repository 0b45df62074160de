"""Defers SIGHUP from the entry point until the command has chosen its disposition.

It uses a handler, because an ignored signal is lost, and child processes inherit a signal mask.
"""

import signal


class DeferredSighup:
    def __init__(self) -> None:
        self._is_pending = False
        self._inherited_disposition = signal.getsignal(signal.SIGHUP)

    def install(self) -> None:
        self._inherited_disposition = signal.signal(signal.SIGHUP, self)

    def __call__(self, *_: object) -> None:
        self._is_pending = True

    def deliver(self) -> None:
        """Restore the inherited disposition, unless another handler was installed since, and raise a pending SIGHUP."""
        if isinstance(signal.getsignal(signal.SIGHUP), DeferredSighup):
            signal.signal(signal.SIGHUP, self._inherited_disposition)
        if self._is_pending:
            self._is_pending = False
            signal.raise_signal(signal.SIGHUP)


deferred_sighup = DeferredSighup()

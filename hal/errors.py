"""The exceptions that plughal raises. Bad arguments raise ValueError or TypeError instead."""

__all__ = [
    "AlreadyExistsError",
    "BackendUnavailableError",
    "CallTimeoutError",
    "ClosedError",
    "ConfigError",
    "CorruptDataError",
    "DeviceLostError",
    "HalError",
    "KernelError",
    "NotFoundError",
    "OutOfMemoryError",
    "OverloadedError",
    "RemoteError",
    "WorkerDiedError",
]


class HalError(Exception):
    """The base of every plughal error."""


class ConfigError(HalError):
    """A setting in the environment or in a config file is wrong."""


class BackendUnavailableError(HalError):
    """The backend that was asked for cannot run here."""


class OutOfMemoryError(HalError, MemoryError):
    """A device, or shared memory, has no room."""

    def __reduce__(self) -> tuple[object, ...]:
        # Or tblib, by which Dask sends exceptions, calls a __new__ that refuses this class.
        return type(self), self.args, vars(self)


class NotFoundError(HalError, LookupError):
    """Nothing live has that name."""


class AlreadyExistsError(HalError):
    """The name is taken."""


class CorruptDataError(HalError):
    """Stored or received bytes are truncated, damaged, or not ours."""


class ClosedError(HalError):
    """The object has been closed or freed."""


class DeviceLostError(HalError):
    """The device has failed, and must be opened again."""


class KernelError(HalError):
    """A kernel failed as it ran. For a Python kernel, `__cause__` is what it raised."""


class WorkerDiedError(HalError):
    """The process that serves the calls has ended."""

    #: As in `subprocess`: the exit code, or minus the signal's number. None if unknown.
    returncode: int | None = None
    #: Had the call begun? If not, it had no effect, and is safe to make again.
    started: bool = False


class OverloadedError(HalError):
    """A call was refused, since `max_queued` calls are waiting already. It has not run."""


class CallTimeoutError(HalError, TimeoutError):
    """A call ran for longer than `call_timeout`."""


class RemoteError(HalError):
    """A method raised an exception that is not one of Python's built-in ones.

    It is also an instance of that exception's class, or else of the nearest built-in one.
    """

    #: The exception's class, such as "mypackage.errors.BadBatch".
    remote_type: str = ""
    #: The traceback in the other process, as text.
    remote_traceback: str = ""

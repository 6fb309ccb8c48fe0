"""The exceptions."""


class Error(Exception):
    """The base of all of ebbtide's errors."""


class StoreFull(Error):
    """A limit was hit, and no room appeared in time."""


class ObjectGone(Error):
    """The object has been freed, or belongs to another store."""


class StoreGone(Error):
    """The store is missing, dead or closed."""


class AccessDenied(Error):
    """The store refuses this process."""


class ProtocolError(Error):
    """The other side speaks another version, or sent nonsense."""


class InvalidInput(Error, ValueError):
    """A bad size, name, shape or other argument."""


class MissingName(KeyError):
    """Raised by a private store, where the likeliest cause is that the name is in another."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} is not in this job's private store. Programs that start side by "
            "side each have their own, unless they meet through `ebbtide run` or `ebbtide serve`."
        )


# Tracebacks and pickles use the public names.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = "ebbtide"

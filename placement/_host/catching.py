"""`catch=`: which exceptions of a body fail only their own element, and the log of those."""

import logging
import weakref
from collections.abc import Sequence

from placement import _source
from placement._errors import PlacementError
from placement._host import jobs
from placement._host.bodies import Body

_logger = logging.getLogger("placement")
_logged = weakref.WeakKeyDictionary[Body, dict[str, BaseException | None]]()
_KINDS = "_placement_kinds"


def stand_in(text: str, kinds: Sequence[type]) -> RuntimeError:
    """What arrives for an exception that cannot be pickled. `catch=` goes by its `kinds`."""
    error = RuntimeError(text)
    vars(error)[_KINDS] = tuple(kinds)
    return error


def _kinds_of(error: BaseException) -> Sequence[type]:
    return vars(error).get(_KINDS) or (type(error),)


def is_caught(body: Body, error: BaseException) -> bool:
    catch = body.catch
    assert isinstance(catch, tuple)  # The check of the option makes it one.
    if isinstance(error, (jobs.Stopped, KeyboardInterrupt)):
        return False  # These end the whole call, and come from outside the body.
    if isinstance(error, PlacementError):
        # A result of the wrong shape is a `ValueError`, but it is a mistake in the program.
        catch = tuple(kind for kind in catch if issubclass(kind, PlacementError))
    return any(issubclass(kind, catch) for kind in _kinds_of(error))


def log_if_first(body: Body, error: BaseException) -> None:
    kind = _kinds_of(error)[0]
    name = f"{kind.__module__}.{kind.__qualname__}"
    seen = _logged.setdefault(body, {})
    if seen.setdefault(name, error) is not error:
        return
    seen[name] = None  # The exception's traceback holds the body.
    _logger.warning(
        "%s failed with %s, so `ok` is false there. Later failures of that type are not logged, "
        "but `placement.profile` counts them.",
        _source.describe(body.name, body.line),
        kind.__name__,
        exc_info=error,
    )

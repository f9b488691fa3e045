"""Keeps the recorder's own faults from the server."""

import functools
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Protocol

Around = Generator[None, Any, None]  # a handler that works before and after its call


class Guard:
    """Around the recorder's own work. If that fails the trace says so, and the server goes on."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self.on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, Exception):
            self.on_error(error)
        return isinstance(error, Exception)


class Listener(Protocol):
    guard: Guard


class CallFailed(Exception):
    """What a handler's `yield` raises if SGLang's call did. The server's own error is not touched."""

    def __init__(self, error: BaseException) -> None:
        self.name = type(error).__name__
        self.is_an_error = isinstance(error, Exception)  # and no signal's exit


def hooked(
    inner: Callable[..., Any],
    handler: Callable[..., Around | None],
    listener_of: Callable[[tuple[Any, ...]], Listener | None],
    inside: set[object] | None = None,
) -> Callable[..., Any]:
    """SGLang's function, which runs exactly once whatever its handler does.

    The handler is a method of the listener, and gets the call's arguments, the named ones last. If it has a `yield`,
    the call runs there and the `yield` gives its result. Meanwhile `inside` has the id of the first argument.
    """

    # One flat function, since every frame of ours is also in each stack that is walked.
    @functools.wraps(inner)
    def hook(*arguments: Any, **named: Any) -> Any:
        listener = listener_of(arguments)
        if listener is None:
            return inner(*arguments, **named)
        try:
            rest = handler(listener, *arguments, *named.values())
            if rest is not None:
                next(rest, None)
        except Exception as error:
            rest = None
            listener.guard.on_error(error)
        owner = id(arguments[0]) if inside is not None else None
        marked = set() if inside is None or owner in inside else inside
        marked.add(owner)
        try:
            result = inner(*arguments, **named)
        except BaseException as error:
            if rest is not None:
                with listener.guard, suppress(CallFailed, StopIteration):
                    rest.throw(CallFailed(error))
            raise
        finally:
            marked.discard(owner)
        if rest is not None:
            try:
                rest.send(result)
            except StopIteration:
                pass
            except Exception as error:
                listener.guard.on_error(error)
        return result

    return hook

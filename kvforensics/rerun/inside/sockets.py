"""A scheduler's sockets. Its messages come from the driver, and its answers go nowhere."""

from collections import deque
from collections.abc import Callable
from typing import Any

from .parts import nothing

INBOX: deque[Any] = deque()


class _Socket:
    def __init__(self, messages: deque[Any]) -> None:
        self._messages = messages

    def recv_pyobj(self, *_: Any, **__: Any) -> Any:
        import zmq

        if not self._messages:
            raise zmq.Again
        return self._messages.popleft()

    def __getattr__(self, _: str) -> Callable[..., None]:
        return nothing


def socket_for(_: Any, kind: int, *__: Any, **___: Any) -> _Socket:
    import zmq

    return _Socket(INBOX if kind == zmq.PULL else deque())

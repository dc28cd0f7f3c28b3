"""`no_grad` and `enable_grad`, as blocks and as decorators."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Generator
from functools import partial, wraps
from types import coroutine
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from hotloop.runtime.trace import THREAD, set_grad_enabled

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class _SureExit:
    """Makes `__exit__` take effect even if Ctrl-C is raised as Python calls it, before any of its code has run.

    A `with` statement fetches `__exit__` before it enters, and drops it on the way out, however it leaves. If the block
    is still open at that moment, the weak reference's callback closes it.
    """

    def __get__(self, block: _GradMode | None, owner: type[_GradMode]) -> Callable[..., None]:
        if block is None:
            return owner._leave
        leave, depth = partial(block._leave), len(block._previous)
        block._watchers[depth] = weakref.ref(leave, partial(block._close_down_to, depth))
        return leave


class _GradMode:
    _enabled: ClassVar[bool]

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        instance = super().__new__(cls)
        return instance if function is None else instance(function)

    def __init__(self) -> None:
        self._previous: list[bool] = []
        self._watchers: dict[int, object] = {}

    def __enter__(self) -> None:
        self._previous.append(THREAD.recorder.grad_enabled)
        set_grad_enabled(self._enabled)

    def _close_down_to(self, depth: int, *_: object) -> None:
        if len(self._previous) > depth:
            set_grad_enabled(self._previous[depth])
            del self._previous[depth:]
        self._watchers.pop(depth, None)

    def _leave(self, *exception: object) -> None:
        self._close_down_to(len(self._previous) - 1)

    if TYPE_CHECKING:

        def __exit__(self, *exception: object) -> None: ...

    else:
        __exit__ = _SureExit()

    def __call__(self, function: F) -> F:
        mode = type(self)

        def call(*arguments: Any, **keywords: Any) -> Any:
            with mode():
                return function(*arguments, **keywords)

        def generate(*arguments: Any, **keywords: Any) -> Any:
            return (yield from _resumed_in(mode, function(*arguments, **keywords)))

        async def await_(*arguments: Any, **keywords: Any) -> Any:
            return await _awaited_in(mode, function(*arguments, **keywords))

        async def generate_async(*arguments: Any, **keywords: Any) -> Any:
            generator = function(*arguments, **keywords)
            resuming = generator.asend(None)
            while True:
                try:
                    item = await _awaited_in(mode, resuming)
                except StopAsyncIteration:
                    return
                try:
                    resuming = generator.asend((yield item))
                except BaseException as error:
                    resuming = generator.athrow(error)

        for is_kind, wrapper in (
            (inspect.isgeneratorfunction, generate),
            (inspect.iscoroutinefunction, await_),
            (inspect.isasyncgenfunction, generate_async),
        ):
            if is_kind(function):
                return cast(F, wraps(function)(wrapper))
        return cast(F, wraps(function)(call))


def _resumed_in(mode: type[_GradMode], generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Delegates to the generator. The mode holds while that runs, and not while it is suspended."""
    resume: Callable[[Any], Any] = generator.send
    argument = None
    while True:
        try:
            with mode():
                item = resume(argument)
        except StopIteration as end:
            return end.value
        try:
            resume, argument = generator.send, (yield item)
        except BaseException as error:
            resume, argument = generator.throw, error


@coroutine
def _awaited_in(mode: type[_GradMode], awaitable: Any) -> Generator[Any, Any, Any]:
    return (yield from _resumed_in(mode, awaitable.__await__()))


def in_grad_mode(enabled: bool, function: Callable[..., T], *arguments: Any) -> T:
    """As a call within `enable_grad` or `no_grad`, at a fraction of the block's cost."""
    previous = THREAD.recorder.grad_enabled
    try:
        set_grad_enabled(enabled)
        result = function(*arguments)
        set_grad_enabled(previous)
    except BaseException:
        # Ctrl-C is raised as a call begins, so in a `finally` it could skip this one.
        set_grad_enabled(previous)
        raise
    return result


class no_grad(_GradMode):
    """Ops in this block, or in the decorated function, generator or coroutine, are not differentiated."""

    _enabled = False


class enable_grad(_GradMode):
    """Undoes an enclosing `no_grad`."""

    _enabled = True

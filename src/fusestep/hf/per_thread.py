"""What belongs to one call of a patched model. Other threads, and pickles, must not see it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


class _Bindings(threading.local):
    def __init__(self) -> None:
        self.stack: tuple[tuple[Any, str, Any], ...] = ()  # an owner, a name and a value


_bindings = _Bindings()
_installing = threading.Lock()


@contextmanager
def bound(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For `lookup` to find, in this thread. The owner is not changed."""
    previous = _bindings.stack
    _bindings.stack = ((owner, name, value), *previous)
    try:
        yield
    finally:
        _bindings.stack = previous


def lookup(owner: Any, name: str, default: Any = None) -> Any:
    for bound_owner, bound_name, value in _bindings.stack:
        if bound_owner is owner and bound_name == name:
            return value
    return default


class _Switch:
    """Stands in an attribute while any thread overrides that. It holds nothing of theirs."""

    def __init__(self, owner: Any, name: str, original: Callable[..., Any]) -> None:
        self.owner = owner
        self.name = name
        self.original = original
        self.was_own = name in owner.__dict__
        self.users = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        replacement = lookup(self.owner, self.name)
        if replacement is None:
            return self.original(*args, **kwargs)
        return replacement(self.original, *args, **kwargs)


def own_attribute(owner: Any, name: str, default: Any = None) -> Any:
    """What the instance itself has under this name, when no thread overrides it."""
    value = owner.__dict__.get(name, default)
    if isinstance(value, _Switch):
        return value.original if value.was_own else default
    return value


@contextmanager
def overridden(
    owner: Any, name: str, replacement: Callable[..., Any], default: Any = None
) -> Iterator[None]:
    """In this thread, `owner.name(...)` is `replacement(the original, ...)`.

    `default` is the original, if the owner has no such attribute.
    """
    attributes = owner.__dict__
    with _unless_compiling(_installing):
        if not isinstance(attributes.get(name), _Switch):
            attributes[name] = _Switch(owner, name, getattr(owner, name, default))
        switch = attributes[name]
        switch.users += 1
    try:
        with bound(owner, name, replacement):
            yield
    finally:
        with _unless_compiling(_installing):
            switch.users -= 1
            if switch.users == 0 and switch.was_own:
                attributes[name] = switch.original
            elif switch.users == 0:
                del attributes[name]


def _unless_compiling(lock: Any) -> Any:
    """torch.compile cannot trace a lock, and changes no real object while it traces."""
    return nullcontext() if torch.compiler.is_compiling() else lock

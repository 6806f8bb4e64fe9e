"""Compiles a kernel variant on first use, and keeps its machine code on disk.

numba's `cache=True` is not used: it confuses closures that share a name, misses changes in other
modules, and runs whatever bytes it finds. Here a file's name covers everything that the code
depends on, and its contents carry a checksum. Any trouble with the cache only costs a compile.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_DIGEST_BYTES = hashlib.sha256().digest_size

# Held across a fork, or a child would inherit numba's and LLVM's locks with no thread to free them.
_compiling = threading.RLock()
_forking = threading.RLock()
if hasattr(os, "register_at_fork"):
    for lock in (_compiling, _forking):  # a fork takes them in the opposite order
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


@contextlib.contextmanager
def _using_numba() -> Iterator[None]:
    with _compiling:
        yield
    # A fork that has been waiting goes first. It would otherwise catch this thread in its next
    # torch call, which may hold a lock of its own.
    with _forking:
        pass


class Kernel(NamedTuple):
    address: int
    call: Callable[[int], None]  # releases the GIL
    library: Any  # owns the code


_loaded: dict[tuple[str, Hashable], Kernel] = {}


def kernel(name: str, variant: Hashable = None) -> Kernel:
    """The compiled `build(variant)` of the module `kernels.<name>`."""
    key = (name, variant)
    if key not in _loaded:
        target = _target()  # Found now, since taking the locks during a compile could deadlock.
        with _using_numba():
            if key not in _loaded:
                _loaded[key] = _load_or_compile(name, variant, target)
    return _loaded[key]


def cache_directory() -> Path:
    if chosen := os.environ.get("FUSESTEP_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusestep"


@functools.cache
def _target() -> tuple[str, str, str]:
    """What the kernels are compiled for: LLVM's triple, processor and features."""
    with _using_numba():
        return _codegen().magic_tuple()


def target_triple() -> str:
    triple, _, _ = _target()
    return triple


@functools.cache
def processor_features() -> frozenset[str]:
    """As LLVM writes them: "+avx2"."""
    _, _, features = _target()
    return frozenset(features.split(","))


def instruction_set() -> str:
    triple, processor, _ = _target()
    known = {"+avx512f": "AVX-512", "+avx2": "AVX2", "+avx": "AVX"}
    baseline = "generic"
    if triple.startswith("x86"):
        baseline = "SSE2"
    elif triple.startswith("a"):  # aarch64 or arm64
        baseline = "NEON"
    name = next((known[flag] for flag in known if flag in processor_features()), baseline)
    return f"{name} ({processor})"


def _codegen() -> Any:
    # Imported late: numba takes longer to import than the rest of fusestep.
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen()


@functools.cache
def _toolchain() -> str:
    import llvmlite
    import numba

    digest = hashlib.sha256()
    here = Path(__file__).parent
    for source in sorted(here.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"{digest.hexdigest()} {numba.__version__} {llvmlite.__version__}"


def _load_or_compile(name: str, variant: Hashable, target: tuple[str, ...]) -> Kernel:
    identity = f"{name} {variant!r} {target} {_toolchain()}"
    stem = f"{name}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    path = cache_directory() / f"{stem}.bin"
    if payload := _read_checked(path):
        symbol, serialized = pickle.loads(payload)
        library = _codegen().unserialize_library(serialized)
    else:
        compiled = compile_kernel(name, variant, stem)
        symbol = compiled.native_name
        library = compiled._library
        _write_checked(path, pickle.dumps((symbol, library.serialize_using_object_code())))
    address = library.get_pointer_to_function(symbol)
    return Kernel(address, _ENTRY_POINT(address), library)


def compile_kernel(name: str, variant: Hashable, symbol: str) -> Any:
    """A fresh numba cfunc, whose `_library.get_asm_str()` shows the assembly."""
    import numba

    function = importlib.import_module(f"{__package__}.kernels.{name}").build(variant)
    function.__qualname__ = symbol  # symbols of all loaded kernels share one namespace
    return numba.cfunc("void(int64)", error_model="numpy", _nrt=False)(function)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read_checked(path: Path) -> bytes | None:
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    payload = contents[_DIGEST_BYTES:]
    return payload if contents[:_DIGEST_BYTES] == _checksum(path, payload) else None


def _write_checked(path: Path, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(_checksum(path, payload) + payload)
            draft.replace(path)

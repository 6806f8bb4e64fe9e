"""Stands in for torch.cuda. There is one stream, and a graph is a list of Python calls."""

import contextlib
import ctypes
from types import SimpleNamespace

import torch

PROPERTIES = SimpleNamespace(
    name="mock H100",
    gcnArchName="mock H100",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    total_memory=80 << 30,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
)
_IDLE = ("_lazy_init", "_lazy_call", "init", "empty_cache", "set_stream")
_IDLE += ("manual_seed_all", "set_rng_state")


def replace_torch_cuda(card, library, devices):
    exchange = library.exchange_device
    held = ctypes.c_longlong.in_dll(library, "held_bytes")
    peak = ctypes.c_longlong.in_dll(library, "peak_bytes")

    def wait_for_event():
        card.note("wait", "an event", [])
        card.catch_up()

    class Stream:
        cuda_stream = 0

        def __init__(self, *args, **kwargs):
            pass

        def wait_stream(self, other):
            pass

        def synchronize(self):
            card.catch_up()

        def record_event(self):
            return SimpleNamespace(synchronize=wait_for_event)

    class Graph(list):
        def replay(self):
            card.catch_up()
            card.run_all(self)

    @contextlib.contextmanager
    def capture(graph, **options):
        card.catch_up()
        card.graph = graph
        try:
            yield
        finally:
            card.graph = None

    def keep_busy(cycles):
        """The device now does nothing until the host next waits for it."""
        card.backlog = card.backlog or []

    for name in _IDLE:  # Each needs a function of its own, since Dynamo goes by their identities.
        setattr(torch.cuda, name, lambda *args, **kwargs: None)
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *args, **kwargs: True,
        get_device_properties=lambda *args: PROPERTIES,
        get_rng_state=lambda *args: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        device_count=lambda: devices,
        current_device=lambda: exchange(-1),
        set_device=lambda device: exchange(torch.cuda._get_device_index(device)),
        _exchange_device=lambda index: exchange(index),
        _maybe_exchange_device=lambda index: exchange(index),
        Stream=Stream,
        current_stream=lambda *args: Stream(),
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=lambda *args: card.catch_up(),
        _sleep=keep_busy,
        set_sync_debug_mode=lambda mode: setattr(card, "waits_raise", mode == "error"),
        CUDAGraph=Graph,
        graph=capture,
        is_current_stream_capturing=lambda: card.graph is not None,
        memory_allocated=lambda *args: held.value,
        max_memory_allocated=lambda *args: peak.value,
        reset_peak_memory_stats=lambda *args: setattr(peak, "value", held.value),
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch._C._cuda_getDevice = lambda: exchange(-1)
    torch._C._cuda_cudaCachingAllocator_is_enabled = lambda: True
    torch._C._cuda_getCurrentRawStream = lambda device: 0  # bitsandbytes takes it on import


def replace_storage_copies():
    """A CPU build cannot make a CUDA storage directly, as deepcopy and torch.load would."""

    def copied(storage, device):
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return data.to(device, copy=True).untyped_storage()

    torch.UntypedStorage.clone = lambda self: copied(self, self.device)
    torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: copied(self, device)


def cudagraphify(model, *args, **kwargs):
    """Stands in for Inductor's graph trees: one recording, on copies of the first inputs."""
    graph = torch.cuda.CUDAGraph()
    recorded = SimpleNamespace(inputs=None, outputs=None)

    def run(inputs):
        if recorded.inputs is None:
            recorded.inputs = [x.clone() if torch.is_tensor(x) else x for x in inputs]
            with torch.cuda.graph(graph):
                recorded.outputs = model(list(recorded.inputs))
        for static, given in zip(recorded.inputs, inputs, strict=True):
            if torch.is_tensor(given):
                static.copy_(given)
        graph.replay()
        return recorded.outputs

    return run

// What torch asks of any device: memory, a current index, and the operators that only make views.
// Every other operator reaches the fallback in card.py.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <map>

using namespace c10;
using std::optional;

extern "C" {
long long held_bytes = 0;
long long peak_bytes = 0;
}

namespace {

constexpr DeviceIndex DEVICES = 2;
constexpr size_t ALIGNMENT = 512;  // As torch's own allocator has it.
// Larger blocks are mapped, so that those of a dry run, which nothing touches, take no memory.
constexpr size_t LEAST_MAPPED = 1 << 20;

thread_local DeviceIndex this_threads_device = 0;
std::mutex accounts;
std::map<const char*, size_t> pinned_blocks;

struct Block {
  char* start;
  size_t size;
  bool is_pinned;
};

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard<std::mutex> lock(accounts);
  if (block->is_pinned) {
    pinned_blocks.erase(block->start);
  } else {
    held_bytes -= block->size;
  }
  if (block->size >= LEAST_MAPPED) {
    munmap(block->start, block->size);
  } else {
    free(block->start);
  }
}

struct Memory : Allocator {
  bool is_pinned;
  explicit Memory(bool is_pinned) : is_pinned(is_pinned) {}

  DataPtr allocate(size_t size) override {
    Device device = is_pinned ? Device(kCPU) : Device(kCUDA, this_threads_device);
    if (size == 0) return DataPtr(nullptr, device);
    size = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* start = size >= LEAST_MAPPED ? mmap(0, size, PROT_READ | PROT_WRITE, flags, -1, 0)
                                       : aligned_alloc(ALIGNMENT, size);
    auto* block = new Block{static_cast<char*>(start), size, is_pinned};
    std::lock_guard<std::mutex> lock(accounts);
    if (is_pinned) {
      pinned_blocks[block->start] = size;
    } else {
      held_bytes += size;
      peak_bytes = std::max(peak_bytes, held_bytes);
    }
    return DataPtr(start, block, release, device);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

Memory device_memory(false);
Memory pinned_memory(true);

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Device getDevice() const override { return Device(kCUDA, this_threads_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) this_threads_device = device.index();
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return this_threads_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  bool isPinnedPtr(const void* pointer) const override {
    auto* address = static_cast<const char*>(pointer);
    std::lock_guard<std::mutex> lock(accounts);
    auto after = pinned_blocks.upper_bound(address);
    if (after == pinned_blocks.begin()) return false;
    auto [start, size] = *--after;
    return address < start + size;
  }
};

const DispatchKeySet ON_CUDA(DispatchKey::CUDA);
const DispatchKeySet ON_CPU(DispatchKey::CPU);

at::Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>,
                 optional<Device> device, optional<bool>, optional<MemoryFormat> format) {
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_generic(size, &device_memory, ON_CUDA, dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype,
                         optional<Layout>, optional<Device> device, optional<bool>) {
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_strided_generic(size, stride, &device_memory, ON_CUDA,
                                           dtype_or_default(dtype));
}

// A CPU tensor on the same memory, which it keeps alive.
at::Tensor as_cpu(const at::Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  auto let_go = [](void* storage) { delete static_cast<Storage*>(storage); };
  DataPtr data(owner->mutable_data(), owner, let_go, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data),
                  GetAllocator(kCPU), true);
  at::Tensor alias = at::detail::make_tensor<TensorImpl>(std::move(storage), ON_CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void as_on_a_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(ON_CPU, stack);
}

void pass_on(torch::Library& library) {
  library.impl("as_cpu", torch::CppFunction::makeFallthrough());
}

}  // namespace

extern "C" int exchange_device(int index) {
  int previous = this_threads_device;
  if (index >= 0) this_threads_device = index;
  return previous;
}

extern "C" void install() {
  impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)].store(new Guard);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  SetAllocator(kCUDA, &device_memory);
}

TORCH_LIBRARY(mock, library) { library.def("as_cpu(Tensor tensor) -> Tensor"); }
TORCH_LIBRARY_IMPL(mock, CUDA, library) { library.impl("as_cpu", as_cpu); }
TORCH_LIBRARY_IMPL(mock, AutogradCUDA, library) { pass_on(library); }
TORCH_LIBRARY_IMPL(mock, Negative, library) { pass_on(library); }
TORCH_LIBRARY_IMPL(mock, Conjugate, library) { pass_on(library); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  for (auto name : {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real",
                    "view_as_complex", "resize_", "set_.source_Storage",
                    "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&as_on_a_cpu>());
  }
}

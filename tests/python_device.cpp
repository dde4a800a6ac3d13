// The device of python_device.py. Its tensors are plain ones in host memory, and its kernels are
// the CPU's. Python cannot give torch an allocator or streams, so this part is C++.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType);  // Its header is slow to compile.
}

// Python reads and sets these.
extern "C" {
struct {
  int64_t allocated, peak, reserved, limit, waits, races, launches, lag;
  char fault[256];
} state = {0, 0, 0, int64_t{8} << 30};
}

namespace {

using at::Tensor;
using c10::IValue;
using Lock = std::lock_guard<std::recursive_mutex>;
constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kCpu(c10::DispatchKey::CPU), kKeys(c10::DispatchKey::PrivateUse1);
// Copying or dropping a tensor can take the GIL, so neither is done while this is held.
auto& mutex = *new std::recursive_mutex;
thread_local bool in_kernel = false;
thread_local int64_t stream = 0;

bool has(const std::string& text, std::initializer_list<const char*> words) {
  for (auto word : words)
    if (text.find(word) != std::string::npos) return true;
  return false;
}

// Streams. A clock holds, for each stream, the latest launch that is known to have finished.

using Clock = std::map<int64_t, int64_t>;
auto& clocks = *new std::map<int64_t, Clock>;
auto& host_clock = *new Clock;
struct LateCopy {
  Tensor to, values;
  int64_t stream, launch;
};
auto& late_copies = *new std::vector<LateCopy>;

void merge(Clock& into, const Clock& other) {
  for (auto [key, launch] : other) into[key] = std::max(into[key], launch);
}

Clock clock_of(int64_t id) {
  Lock lock(mutex);
  return clocks[id];
}

void deliver(Clock clock) {
  std::vector<LateCopy> due;
  {
    Lock lock(mutex);
    for (auto& copy : std::exchange(late_copies, {}))
      (copy.launch <= clock[copy.stream] ? due : late_copies).push_back(std::move(copy));
  }
  c10::impl::ExcludeDispatchKeyGuard plain(c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
                                           c10::DispatchKeySet(c10::DispatchKey::BackendSelect) -
                                           kCpu);
  for (auto& copy : due) copy.to.copy_(copy.values);
}

void raise_fault() {
  TORCH_CHECK(!state.fault[0], "CUDA error: ", std::string(state.fault),
              "\nCUDA kernel errors might be asynchronously reported at some other API call, so "
              "the stacktrace below might be incorrect.\nFor debugging consider passing "
              "CUDA_LAUNCH_BLOCKING=1");
}

void wait_for(const Clock& clock) {
  {
    Lock lock(mutex);
    state.waits++;
    state.lag = 0;
    raise_fault();
    merge(host_clock, clock);
  }
  deliver(clock);
}

// Memory.

struct Block {
  size_t size;
  bool is_pinned;
  int64_t stream = 0, written_at = 0;
};
auto& blocks = *new std::map<const void*, Block>;

std::string size_text(int64_t size) {
  const char* units[] = {"%.0f bytes", "%.2f KiB", "%.2f MiB", "%.2f GiB"};
  double number = size;
  int unit = 0;
  for (; unit < 3 && number > 1024; unit++) number /= 1024;
  char text[64];
  snprintf(text, sizeof text, units[unit], number);
  return text;
}

void release(void* data) {
  Lock lock(mutex);
  if (auto found = blocks.find(data); found != blocks.end()) {
    state.allocated -= found->second.is_pinned ? 0 : found->second.size;
    blocks.erase(found);
  }
  c10::free_cpu(data);
}

bool is_counted(const void* data) {
  Lock lock(mutex);
  return blocks.count(data);
}

void take(int64_t size) {
  if (size > state.limit - state.allocated) {
    state.reserved = state.allocated;  // CUDA's allocator empties its cache before it gives up.
    TORCH_CHECK_WITH(
        OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", size_text(size),
        ". GPU 0 has a total capacity of ", size_text(state.limit), " of which ",
        size_text(state.limit - state.reserved), " is free. Of the allocated memory ",
        size_text(state.allocated), " is allocated by PyTorch, and 0 bytes is reserved by PyTorch "
        "but unallocated. If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.");
  }
  state.allocated += size;
  state.peak = std::max(state.peak, state.allocated);
  state.reserved = std::max(state.reserved, state.allocated);
}

struct Allocator : c10::Allocator {
  enum Kind { DEVICE, PINNED, HOST } kind;
  explicit Allocator(Kind kind) : kind(kind) {}

  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    // What a kernel allocates for itself, such as a cast of its input, is the device's memory too.
    bool counts = kind == DEVICE || (kind == HOST && in_kernel);
    if (counts) take(size);
    void* data = c10::alloc_cpu(size);
    if (data && (counts || kind == PINNED)) blocks[data] = {size, kind == PINNED};
    return {data, data, release, kind == DEVICE ? kDevice : c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
auto* device_memory = new Allocator(Allocator::DEVICE);
auto* pinned_memory = new Allocator(Allocator::PINNED);

void resize(const c10::Storage& storage, size_t size) {
  auto data = device_memory->allocate(size);
  if (size && storage.data()) memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

Tensor over(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// One launch: it gives the CPU's kernel other tensors over the same memory.
struct Launch {
  std::map<c10::StorageImpl*, c10::Storage> storages;
  std::vector<std::pair<Tensor, Tensor>> written;
  std::map<c10::TensorImpl*, Tensor> moved;
  int64_t number;

  Launch() {
    Lock lock(mutex);
    if (state.fault[0] && state.lag-- <= 0) raise_fault();
    merge(clocks[stream], host_clock);
    number = clocks[stream][stream] = ++state.launches;
  }

  void touch(const Tensor& tensor, bool writes) {
    Lock lock(mutex);
    if (auto found = blocks.find(tensor.storage().data()); found != blocks.end()) {
      Block& block = found->second;
      state.races += block.written_at > clocks[stream][block.stream];
      if (writes) block.stream = stream, block.written_at = number;
    }
  }

  Tensor on_host(const Tensor& tensor, bool writes) {
    if (!tensor.defined() || tensor.is_cpu()) return tensor;
    touch(tensor, writes);
    const auto& own = tensor.storage();
    auto& storage = storages[own.unsafeGetStorageImpl()];
    if (!storage)
      storage = c10::Storage({}, own.nbytes(), c10::DataPtr(own.mutable_data(), c10::kCPU),
                             c10::GetCPUAllocator(), true);
    Tensor alias = over(storage, kCpu, tensor);
    if (writes) written.emplace_back(alias, tensor);
    return alias;
  }

  Tensor on_device(const Tensor& result) {
    if (!result.defined()) return result;
    for (auto& [alias, tensor] : written)
      if (alias.is_same(result)) return tensor;
    if (auto found = moved.find(result.unsafeGetTensorImpl()); found != moved.end())
      return found->second;
    const auto& own = result.storage();
    c10::Storage storage({}, 0, device_memory, true);
    if (own.unique() && own.data_ptr().get_deleter() == release && is_counted(own.data())) {
      auto data = own.set_data_ptr({});  // A copy would count twice.
      data.unsafe_set_device(kDevice);
      storage.set_data_ptr_noswap(std::move(data));
      storage.set_nbytes(own.nbytes());
    } else if (own.nbytes()) {
      resize(storage, own.nbytes());
      memcpy(storage.mutable_data(), own.data(), own.nbytes());
    }
    Tensor tensor = over(storage, kKeys, result);
    touch(tensor, true);
    return moved[result.unsafeGetTensorImpl()] = tensor;
  }

  void follow_resizes() {
    for (auto& [alias, tensor] : written) {
      if (const auto& grown = alias.storage(); grown.data() != tensor.storage().data()) {
        resize(tensor.storage(), grown.nbytes());
        memcpy(tensor.storage().mutable_data(), grown.data(), grown.nbytes());
      }
      if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                            alias.storage_offset());
    }
  }
};

IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, mapped(list.get(i), function));
  return list;
}

// The device has a random state of its own, which the CPU's generator holds while a kernel draws.
extern "C" void swap_random_states() {
  static auto& own = *new at::Generator(at::detail::createCPUGenerator());
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor other = cpu.get_state();
  cpu.set_state(own.get_state());
  own.set_state(other);
}

void call_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_random_states();
  auto swap_back = c10::make_scope_exit([&] { if (draws) swap_random_states(); });
  in_kernel = true;
  try {
    op.redispatchBoxed(kCpu, stack);
  } catch (...) {
    in_kernel = false;
    throw;
  }
  in_kernel = false;
}

const bool launches_block = [] {  // As by CUDA, it is read once.
  const char* value = getenv("CUDA_LAUNCH_BLOCKING");
  return value && std::string(value) == "1";
}();

void run(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  auto* returned = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if (name == "aten::record_stream") return torch::jit::drop(stack, 2);
  if ((returned && !returned->isWrite()) || has(name, {"::set_", "::resize_", "::is_set_to"}))
    return op.redispatchBoxed(kCpu, stack);  // These touch no element.

  Launch launch;
  c10::Stack given, zeroed;
  auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto& argument = schema.arguments()[i];
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    given.push_back(mapped(arguments[i], [&](const Tensor& tensor) {
      TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || (!tensor.dim() && !writes) ||
                      argument.name() == "indices",
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  kDevice, " and cpu!");
      return launch.on_host(tensor, writes);
    }));
  }
  c10::Stack results = given;
  try {
    call_on_cpu(op, &results);
  } catch (const c10::Error& error) {
    std::string message = error.what_without_backtrace();
    if (!has(message, {"index out of range", "tried to access", "out of bounds", "between 0 and 1"}))
      throw;
    // A GPU finds that out only after the call has returned, with some result.
    deliver(clock_of(stream));
    strcpy(state.fault, "device-side assert triggered");
    if (launches_block) raise_fault();
    results.clear();
    for (const auto& value : given)
      results.push_back(mapped(value, [&](const Tensor& tensor) {
        for (auto& pair : launch.written)
          if (pair.first.is_same(tensor)) return tensor;
        return tensor.defined() ? tensor.clone().zero_() : tensor;
      }));
    call_on_cpu(op, &results);
  }
  launch.follow_resizes();
  for (const auto& result : results)
    stack->push_back(mapped(result, [&](const Tensor& each) { return launch.on_device(each); }));
  if (has(name, {"_local_scalar_dense", "::nonzero", "::masked_select", "unique", "::equal"}))
    wait_for(clock_of(stream));
}

void convolve(const c10::OperatorHandle&, c10::Stack* stack) {
  run(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  Launch launch;
  Tensor values = launch.on_host(from, false), target = launch.on_host(to, true);
  if (non_blocking && to.is_cpu() && to.is_pinned()) {
    if (state.fault[0]) return to;  // What is queued behind a failed kernel never runs.
    // Until the copy arrives, the memory holds NaN.
    LateCopy copy{over(to.storage(), kCpu, to), values.clone(), stream, launch.number};
    target.fill_(to.is_floating_point() ? NAN : 1);
    std::unique_lock lock(mutex);
    late_copies.push_back(std::move(copy));
    lock.unlock();
    return to;
  }
  if (from.is_cpu()) deliver(clock_of(stream));
  target.copy_(values);
  if (from.is_cpu() != to.is_cpu() && (to.is_cpu() || !non_blocking)) wait_for(clock_of(stream));
  return to;
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>,
             std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(size, device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, device_memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

template <bool widens>
void autocast(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  auto dtype = widens ? c10::kFloat : at::autocast::get_autocast_dtype(kType);
  for (auto value = stack->end() - op.schema().arguments().size(); value < stack->end(); value++)
    *value = mapped(*value, [&](const Tensor& each) {
      return each.defined() && each.is_floating_point() ? each.to(dtype) : each;
    });
  op.callBoxed(stack);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  static Stream of(int64_t id) { return Stream(Stream::UNSAFE, kDevice, id); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return of(stream); }
  Stream getDefaultStream(Device) const override { return of(0); }
  Stream getNewStream(Device, int) const override {
    static std::atomic<int64_t> count;
    return of(++count);
  }
  Stream exchangeStream(Stream other) const override {
    return of(std::exchange(stream, other.id()));
  }
  void record(void** event, const Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    delete static_cast<Clock*>(*event);
    *event = new Clock(clocks[on.id()]);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const Stream& on) const override {
    Lock lock(mutex);
    if (event) merge(clocks[on.id()], *static_cast<Clock*>(event));
  }
  bool queryStream(const Stream&) const override { return raise_fault(), true; }
  void synchronizeEvent(void* event) const override { wait_for(*static_cast<Clock*>(event)); }
  void synchronizeStream(const Stream& on) const override { wait_for(clock_of(on.id())); }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock all;
    std::unique_lock lock(mutex);
    for (auto& pair : clocks) merge(all, pair.second);
    lock.unlock();
    wait_for(all);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    Lock lock(mutex);
    auto found = blocks.find(data);
    return found != blocks.end() && found->second.is_pinned;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize(storage, size);
  }
};

const bool is_registered = [] {
  c10::SetAllocator(kType, device_memory);
  c10::SetCPUAllocator(new Allocator(Allocator::HOST), 1);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

#define BOXED(function) torch::CppFunction::makeFromBoxedFunction<function>()

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(BOXED(run)); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("convolution_overrideable", BOXED(convolve));
  for (auto name : {"convolution_backward", "native_layer_norm", "native_group_norm", "mse_loss",
                    "smooth_l1_loss"})
    library.impl(name, BOXED(run));
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (auto name : {"linear", "matmul", "mm", "bmm", "addmm", "conv2d"})
    library.impl(name, BOXED(autocast<false>));
  for (auto name : {"mse_loss", "cross_entropy_loss", "layer_norm", "exp", "log"})
    library.impl(name, BOXED(autocast<true>));
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

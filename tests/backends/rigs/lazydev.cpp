// A strict fake device under real torch: two devices with streams and events, whose copies run only
// when something waits for their stream. Like CUDA it keeps no tensor alive for a copy, reuses freed
// device memory at once on the stream that allocated it, and stages memory that is not pinned.
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <deque>
#include <map>

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
using Key = std::pair<int, int64_t>;  // device, stream
using Lock = std::lock_guard<std::recursive_mutex>;

struct Queue { std::deque<std::function<void()>> work; size_t finished = 0; };
struct Mark { Key key; size_t position; };
struct Memory { size_t size; Key owner; std::vector<Key> users; std::vector<Mark> marks; bool free; };

auto& mutex = *new std::recursive_mutex;
auto& queues = *new std::map<Key, Queue>;
auto& memories = *new std::map<void*, Memory>;
auto& pinned = *new std::map<const char*, size_t>;
int64_t streams_made = 0, uploads = 0, contexts = 0;
bool honour_record_stream = true, has_streams = false;
thread_local c10::DeviceIndex device = 0;
thread_local int64_t current[kDevices] = {};

// A call into CUDA's runtime makes a context on the calling thread's current device.
void use_current_device() { Lock lock(mutex); contexts |= 1 << device; }

Key key_of(c10::Stream stream) { return {stream.device_index(), stream.id()}; }
Key current_key(int index) { return {index, current[index]}; }
Mark mark(Key key) { Lock lock(mutex); return {key, queues[key].finished + queues[key].work.size()}; }
bool passed(Mark mark) { Lock lock(mutex); return queues[mark.key].finished >= mark.position; }
void enqueue(Key key, std::function<void()> work) { Lock lock(mutex); queues[key].work.push_back(work); }

void run_to(Mark mark) {
  Lock lock(mutex);
  for (auto& queue = queues[mark.key]; !passed(mark); queue.finished++) {
    queue.work.front()();
    queue.work.pop_front();
  }
}

void release(void* ptr) {
  Lock lock(mutex);
  auto& memory = memories.at(ptr);
  for (auto user : memory.users) memory.marks.push_back(mark(user));
  memory.free = true;
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    void* ptr = nullptr;
    for (auto& [address, memory] : memories)
      if (memory.free && memory.size == size && memory.owner == current_key(device) &&
          std::all_of(memory.marks.begin(), memory.marks.end(), passed))
        ptr = address;
    if (!ptr) ptr = memset(aligned_alloc(512, size / 512 * 512 + 512), 0xEE, size);
    memories[ptr] = {size, current_key(device), {}, {}, false};
    return {ptr, ptr, release, c10::Device(kType, device)};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not on this fake"); }
} device_allocator;

struct PinnedImpl : at::CachingHostAllocatorImpl<c10::Stream, Mark> {
  void allocate_host_memory(size_t size, void** ptr) override {
    Lock lock(mutex);
    TORCH_CHECK(*ptr = aligned_alloc(512, size / 512 * 512 + 512), "out of memory");
    pinned[static_cast<char*>(*ptr)] = size;
  }
  void free_block(at::HostBlock<c10::Stream>* block) override {
    Lock lock(mutex);
    pinned.erase(static_cast<char*>(block->ptr_));
    ::free(block->ptr_);
  }
  void record_stream(std::optional<std::vector<Mark>>& marks, c10::Stream stream) override {
    marks->push_back(mark(key_of(stream)));
  }
  bool query_event(Mark& mark) override { return passed(mark); }
};

DECLARE_HOST_ALLOCATOR(PinnedAllocator, PinnedImpl, release_pinned, pinned_allocator)

// The end of the pinned allocation that holds this byte, or null.
const char* pinned_end(const void* data) {
  Lock lock(mutex);
  auto after = pinned.upper_bound(static_cast<const char*>(data));
  if (after == pinned.begin()) return nullptr;
  auto [start, size] = *std::prev(after);
  return data < start + size ? start + size : nullptr;
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return pinned_end(data); }
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device on, int64_t id) { return c10::Stream(c10::Stream::UNSAFE, on, id); }
  static c10::Device whole(c10::Device on) { return {kType, on.has_index() ? on.index() : device}; }
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, device}; }
  void uncheckedSetDevice(c10::Device to) const noexcept override { device = whole(to).index(); }
  void setDevice(c10::Device to) const override {
    TORCH_CHECK(to.index() < kDevices, "invalid device ordinal");
    if (whole(to).index() != device) contexts |= 1 << to.index();  // as cudaSetDevice makes one
    uncheckedSetDevice(to);
  }
  c10::Device exchangeDevice(c10::Device to) const override {
    auto old = getDevice();
    setDevice(to);
    return old;
  }
  c10::Stream getStream(c10::Device on) const override {
    if (!std::exchange(has_streams, true)) use_current_device();  // to ask for its priorities
    return stream(whole(on), current[whole(on).index()]);
  }
  c10::Stream getDefaultStream(c10::Device on) const override { return stream(whole(on), 0); }
  c10::Stream getNewStream(c10::Device on, int) const override { return stream(whole(on), ++streams_made); }
  c10::Stream exchangeStream(c10::Stream to) const override {
    return stream(to.device(), std::exchange(current[to.device_index()], to.id()));
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Mark*>(*event);
    *event = new Mark(mark(key_of(on)));
  }
  void destroyEvent(void* event, c10::DeviceIndex on) const noexcept override {
    if (on != device) contexts |= 1 << device;  // torch's CUDA guard goes there, and sets this one again
    delete static_cast<Mark*>(event);
  }
  void block(void* event, const c10::Stream& on) const override {
    enqueue(key_of(on), [until = *static_cast<Mark*>(event)] { run_to(until); });
  }
  bool queryEvent(void* event) const override {
    use_current_device();
    return passed(*static_cast<Mark*>(event));
  }
  void synchronizeEvent(void* event) const override {
    use_current_device();
    run_to(*static_cast<Mark*>(event));
  }
  bool queryStream(const c10::Stream& on) const override { return passed(mark(key_of(on))); }
  void synchronizeStream(const c10::Stream& on) const override { run_to(mark(key_of(on))); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Lock lock(mutex);
    contexts |= 1 << index;
    use_current_device();  // torch's CUDA guard ends by setting this one again
    for (auto& [key, queue] : queues)
      if (key.first == index) run_to(mark(key));
  }
};

at::Tensor on_host(const at::Tensor& tensor) {
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  auto where = source.is_cpu() ? target.device() : source.device();
  auto key = current_key(where.index());
  auto from = on_host(source);
  // CUDA copies the bare bytes and then conjugates them on the host, without waiting for them.
  if (non_blocking && target.is_cpu() && pinned_end(target.data_ptr())) from._set_conj(target.is_conj());
  enqueue(key, [from, to = on_host(target)]() mutable {
    c10::InferenceMode no_version_counters;
    at::native::copy_(to, from, false);
  });
  if (!source.is_cpu() && !target.is_cpu()) return target;
  uploads += source.is_cpu();
  auto& host = source.is_cpu() ? source : target;
  auto end = pinned_end(host.data_ptr());
  bool dense = host.is_non_overlapping_and_dense();
  TORCH_CHECK(!end || !dense || static_cast<char*>(host.data_ptr()) + host.nbytes() <= end,
              "the copy crosses the end of a pinned allocation");
  if (non_blocking && end && dense)
    pinned_allocator.record_event(host.data_ptr(), host.storage().data_ptr().get_context(), Guard::stream(where, key.second));
  else
    run_to(mark(key));
  return target;
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> on, std::optional<bool>) {
  c10::DeviceGuard guard(*on);
  return at::detail::empty_strided_generic(size, stride, &device_allocator,
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> on, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*on);
  return at::detail::empty_generic(size, &device_allocator,
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(dtype), format);
}

void record_stream(at::Tensor& tensor, at::Stream stream) {
  Lock lock(mutex);
  auto& data = tensor.storage().data_ptr();
  // As on CUDA, a storage that the allocator did not make is passed over in silence.
  if (honour_record_stream && data.get_deleter() == release)
    memories.at(data.get()).users.push_back(key_of(stream));
}

at::Tensor copy_result(const at::Tensor& source, const at::Tensor& target) {
  if (target.sizes() != source.sizes()) {
    auto fresh = empty(source.sizes(), target.scalar_type(), {}, target.device(), {}, {});
    target.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    target.unsafeGetTensorImpl()->set_sizes_contiguous(source.sizes());
  }
  return copy_from(source, target, false);
}

void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack); }

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_result);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

// Without this, torch would resolve a conjugate by copying it, which leads back here.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

// Every other operation blocks: it copies its arguments to the host on the current stream.
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>()); }

extern "C" void lazydev_install() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::setHostAllocator(kType, &pinned_allocator);
  c10::SetAllocator(kType, &device_allocator);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
}

extern "C" void lazydev_register(const char* ptr, size_t size) { Lock lock(mutex); pinned[ptr] = size; }
extern "C" void lazydev_unregister(const char* ptr) { Lock lock(mutex); pinned.erase(ptr); }
extern "C" int lazydev_blocks_on(int index) {
  Lock lock(mutex);
  return std::count_if(memories.begin(), memories.end(), [&](auto& m) { return m.second.owner.first == index; });
}
extern "C" int lazydev_uploads() { return uploads; }
extern "C" int lazydev_take_contexts() { return std::exchange(contexts, 0); }
extern "C" void lazydev_honour_record_stream(bool honour) { honour_record_stream = honour; }

// Makes "cuda" a device type that a CPU build of torch accepts. Autograd's engine and every device
// guard ask for these objects from C++, where Python cannot stand in for them.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

namespace {

// Work is done when its call returns, so streams and events have nothing to do.
struct PretendedGuard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return count; }
  Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getStream(Device device) const override { return getDefaultStream(device); }
  Stream getNewStream(Device device, int) const override { return getDefaultStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}

  static inline c10::DeviceIndex count = 1;
  static inline thread_local c10::DeviceIndex current = 0;  // as in CUDA, each thread has its own
};

// Host memory that remembers that it is pinned.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* start = c10::alloc_cpu(bytes);
    std::lock_guard guard(lock);
    if (start) sizes[static_cast<const char*>(start)] = bytes;
    return {start, start, &release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  static void release(void* start) {
    std::lock_guard guard(lock);
    sizes.erase(static_cast<const char*>(start));
    c10::free_cpu(start);
  }
  static bool holds(const char* address) {
    std::lock_guard guard(lock);
    auto block = sizes.upper_bound(address);
    return block != sizes.begin() && (--block, address < block->first + block->second);
  }

  static inline std::mutex lock;
  static inline std::map<const char*, size_t> sizes;
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, PretendedGuard);

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::holds(static_cast<const char*>(data));
  }
  Allocator* getPinnedMemoryAllocator() const override {
    static PinnedAllocator allocator;
    return &allocator;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" {
void set_device_count(int count) { PretendedGuard::count = count; }
void set_device(int index) { PretendedGuard::current = index; }
int current_device() { return PretendedGuard::current; }
}

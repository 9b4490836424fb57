// An arena for PyTorch's large CPU tensors. host_memory.py builds it and says why.
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <unordered_map>

namespace {

constexpr size_t SMALLEST = 1 << 16, GRAIN = 256, HUGE_PAGE = 1 << 21;

class Arena final : public c10::Allocator {
 public:
  static inline Arena* instance = nullptr;

  Arena(char* start, size_t size) : fallback(c10::GetDefaultCPUAllocator()), holes{{start, size}} {}

  c10::DataPtr allocate(size_t size) override {
    void* data = size < SMALLEST ? nullptr : take((size + GRAIN - 1) / GRAIN * GRAIN);
    if (!data) return fallback->allocate(size);
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

 private:
  // The lowest hole that fits, which keeps the touched part of the arena short.
  char* take(size_t size) {
    std::lock_guard lock(mutex);
    for (auto [start, room] : holes)
      if (room >= size) {
        holes.erase(start);
        if (room > size) holes[start + size] = room - size;
        taken[start] = size;
        return start;
      }
    return nullptr;
  }

  bool give_back(char* start) {
    std::lock_guard lock(mutex);
    auto block = taken.extract(start);
    if (!block) return false;
    c10::profiledCPUMemoryReporter().Delete(start);
    auto hole = holes.emplace(start, block.mapped()).first;
    if (auto after = holes.extract(start + hole->second)) hole->second += after.mapped();
    if (hole != holes.begin())
      if (auto before = std::prev(hole); before->first + before->second == start) {
        before->second += hole->second;
        holes.erase(hole);
      }
    return true;
  }

  static void release(void* data) {
    if (!instance->give_back(static_cast<char*>(data))) instance->fallback->raw_deallocate(data);
  }

  c10::Allocator* fallback;
  std::mutex mutex;
  std::map<char*, size_t> holes;
  std::unordered_map<char*, size_t> taken;
};

}  // namespace

// Only address space is reserved; pages are taken as they are first touched, and then kept.
extern "C" void install_arena(size_t size) {
  void* region = mmap(nullptr, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (region == MAP_FAILED) return;
  char* start = static_cast<char*>(region) + -reinterpret_cast<uintptr_t>(region) % HUGE_PAGE;
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  c10::SetCPUAllocator(Arena::instance = new Arena(start, size), 1);
}

// The launcher: include this, and link with -ldl. It throws attntune::Error.
#pragma once
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>

#include "arguments.hpp"
#include "table.hpp"

namespace attntune {

constexpr std::size_t kCounterBytes = 4 * kMaxCounters;
constexpr std::size_t kMaxWorkspaceBytes = kCounterBytes + kMaxScratchBytes;  // enough for any call

inline std::uint32_t crc32_of(std::string_view bytes) {
  std::uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xedb88320u;
  }
  return ~crc;
}

// The folder's kernels, loaded in the current CUDA context, which must be current for every launch
// too. Any number of threads may share one. It must outlive its launches, and graphs that hold
// them.
class Dispatcher {
 public:
  // A `strict` one throws where it would use a default, or a stale or another GPU's entry.
  explicit Dispatcher(const std::string& folder, bool strict = false) : strict_(strict) {
    find_table();
    for (const Cubin& cubin : table_->cubins) load(folder, cubin);
    for (const Kernel& kernel : table_->kernels) {
      driver::api().set_attribute(functions_[kernel.cubin], driver::kMaxDynamicSmem,
                                  int(kernel.smem_bytes));
    }
  }

  const Table& table() const { return *table_; }
  bool borrowed() const { return borrowed_; }  // whether the table is for another kind of GPU

  Choice choose(const Call& call) const { return choose(problem_of(call)); }

  std::size_t workspace_bytes(const Call& call) const {
    if (call.q.empty()) return 0;
    const Problem problem = problem_of(call);
    return bytes_for(grid_of(choose(problem).kernel->rule, problem, sm_count_));
  }

  // `stream` is a CUstream or cudaStream_t. This can be captured in a graph.
  void launch(const Call& call, Workspace workspace, void* stream = nullptr) const {
    if (call.q.empty()) return;
    const Problem problem = problem_of(call);
    const Kernel& kernel = *choose(problem).kernel;
    const Grid grid = grid_of(kernel.rule, problem, sm_count_);
    require(bytes_for(grid) <= (workspace.data ? workspace.bytes : 0) &&
                address_of(workspace.data) % 16 == 0,
            "The workspace is too small, or not 16-byte aligned. See workspace_bytes().");

    Params params = {};
    put_operands(params, call, problem, kernel);
    put_schedule(params, problem, kernel.rule, grid);
    put_options(params, call, problem);
    if (call.mask.data) put_mask(params, call.mask);
    if (call.bias.data) put_bias(params, call, kernel);
    params.counter = address_of(workspace.data), params.workspace = params.counter + kCounterBytes;

    const driver::LaunchAttribute overlap = {driver::kOverlapLaunches, 0, {1}};
    const driver::LaunchConfig config = {
        {unsigned(grid.blocks), 1, 1}, {kernel.threads, 1, 1}, kernel.smem_bytes, stream, &overlap,
        kernel.dependent_launch};
    void* arguments[] = {&params};
    driver::api().launch(&config, functions_[kernel.cubin], arguments, nullptr);
  }

  static std::size_t mask_bytes(const PairShape& shape) { return MaskLayout::of(shape).bytes(); }

  // Packs booleans, true where a query sees a key. The result lives in `memory`, and serves any
  // number of calls that run after this on the stream.
  BlockMask pack_mask(const PairTensor& keep, Workspace memory, void* stream = nullptr) const {
    require(table_->mask_cubin != kNoKernel,
            "The folder has no cubin for a mask. Tune a problem with one, and export again.");
    const MaskLayout layout = MaskLayout::of(keep.shape);
    require(memory.data && memory.bytes >= std::size_t(layout.bytes()) &&
                address_of(memory.data) % 16 == 0,
            "The mask's memory is too small, or not 16-byte aligned. See mask_bytes().");
    require(keep.data || layout.cells() == 0, "The mask's booleans have no memory.");
    PackParams params = PackParams::of(keep, memory.data);
    void* arguments[] = {&params};
    const i64 packing = std::min(ceil_div(layout.cells(), kHelperThreads / 32), 8 * sm_count_);
    const i64 blocks[] = {packing, 2 * layout.slices};
    for (int i = 0; i < 2; ++i) {
      const driver::LaunchConfig config = {
          {unsigned(blocks[i]), 1, 1}, {kHelperThreads, 1, 1}, kMaskSmemBytes, stream, nullptr, 0};
      if (blocks[i])
        driver::api().launch(&config, functions_[table_->mask_cubin + i], arguments, nullptr);
    }
    return {memory.data, keep.shape};
  }

 private:
  static constexpr std::size_t kMaxRemembered = 4096;

  struct Unload {
    void operator()(void* module) const { driver::api().unload_module.status_of(module); }
  };

  static std::size_t bytes_for(const Grid& grid) {
    return grid.counters ? kCounterBytes + grid.workspace_bytes : 0;
  }

  void find_table() {
    const driver::Api& api = driver::api();
    int device = 0, major = 0, minor = 0, sm_count = 0;
    char name[256] = {};
    require(api.current_device.status_of(&device) == 0,
            "This thread has no CUDA context. Call cudaSetDevice() or cuCtxSetCurrent() first.");
    api.device_name(name, sizeof name - 1, device);
    api.device_attribute(&major, driver::kMajor, device);
    api.device_attribute(&minor, driver::kMinor, device);
    api.device_attribute(&sm_count, driver::kSmCount, device);

    const Gpu gpu = {name, 10 * major + minor, sm_count};
    table_ = table_for(kTables, gpu), sm_count_ = sm_count;
    borrowed_ = !table_ || !(table_->gpu == gpu);
    if (!table_ || (strict_ && borrowed_)) {
      throw Error("The table was made for the " + std::string(kTables[0].gpu.name) +
                  ", and this GPU is the " + name + ". Tune on it, and export again.");
    }
  }

  void load(const std::string& folder, const Cubin& cubin) {
    const std::string path = folder + "/" + cubin.file;
    std::ifstream file(path, std::ios::binary);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    if (!file || crc32_of(image) != cubin.crc32) {
      throw Error(path + " is missing, damaged, or from another export than this program's " +
                  "headers. Build the program from the folder that it loads.");
    }
    void *module = nullptr, *function = nullptr;
    driver::api().load_module(&module, image.c_str());
    modules_.emplace_back(module);
    driver::api().get_function(&function, module, cubin.symbol);
    functions_.push_back(function);
  }

  Choice choose(const Problem& problem) const {
    const std::lock_guard<std::mutex> guard(mutex_);
    if (const auto known = remembered_.find(problem); known != remembered_.end())
      return known->second;
    const Gpu gpu = {borrowed_ ? "" : table_->gpu.name, table_->gpu.compute_capability, sm_count_};
    const Choice choice = look_up(*table_, problem, gpu);
    require(choice.match != Match::kUnsafe,
            "Every config for this call has failed its check on this GPU, or may exceed the "
            "max_error of its entry. Tune it, and export again.");
    require(choice.kernel,
            "The folder has no cubin for this type, head dim, page size or feature. "
            "Tune one such problem, and export again. Kernels for 8 bits, dropout and the "
            "backward pass run from Python only.");
    require(!strict_ || choice.entry,
            "No entry fits this call, and the dispatcher is strict. Tune it.");
    require(!strict_ || !choice.entry->stale,
            "This call's entry is stale, and the dispatcher is strict. Tune it again.");
    if (remembered_.size() >= kMaxRemembered) remembered_.clear();
    return remembered_[problem] = choice;
  }

  const bool strict_;
  const Table* table_ = nullptr;
  bool borrowed_ = false;
  i64 sm_count_ = 0;
  std::vector<std::unique_ptr<void, Unload>> modules_;
  std::vector<void*> functions_;  // by cubin
  mutable std::mutex mutex_;
  mutable std::map<Problem, Choice> remembered_;
};

}  // namespace attntune

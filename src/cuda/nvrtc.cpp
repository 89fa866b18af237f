// Finds an NVRTC whose output the driver can run.
#include "cuda/nvrtc.h"

#include <link.h>

#include <vector>

#include "cuda/driver.h"
#include "cuda/environment.h"
#include "cuda/shared_library.h"
#include "tilewise/error.h"

namespace tilewise::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kOldestMajor = kOldestCuda / 1000;
constexpr int kMajorWithoutDriver = 13;

struct Candidate {
  fs::path path;
  bool only_if_loaded = false;
};

// In a wheel this code lies in site-packages/tilewise, and NVIDIA's wheels in site-packages/nvidia.
fs::path nvidia_wheels() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&nvidia_wheels), &self);
  const fs::path file = self.dli_fname == nullptr ? "" : self.dli_fname;
  return file.parent_path().parent_path() / "nvidia";
}

// The best come first: the one that the process already uses, then the one that pip installed.
std::vector<Candidate> candidates(int newest_major) {
  if (const std::string chosen = environment("TILEWISE_NVRTC"); !chosen.empty()) return {{chosen}};

  std::vector<Candidate> found;
  const auto look_in = [&](const fs::path& folder, bool only_if_loaded = false) {
    if (!folder.empty() && folder.is_relative()) return;  // Never load from the working directory.
    for (int major = newest_major; major >= kOldestMajor; --major) {
      found.push_back({folder / ("libnvrtc.so." + std::to_string(major)), only_if_loaded});
    }
  };
  look_in("", /*only_if_loaded=*/true);
  for (int major = newest_major; major > kOldestMajor; --major) {
    look_in(nvidia_wheels() / ("cu" + std::to_string(major)) / "lib");
  }
  look_in(nvidia_wheels() / "cuda_nvrtc/lib");
  look_in("");
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    look_in(fs::path(environment(variable)) / "lib64");
  }
  look_in("/usr/local/cuda/lib64");
  return found;
}

int version_of(void* library) {
  const decltype(&nvrtcVersion) get_version = Symbol(library, "nvrtcVersion");
  int major = 0;
  int minor = 0;
  get_version(&major, &minor);
  return 1000 * major + 10 * minor;
}

Nvrtc bind(void* library) {
  const link_map* loaded = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded));
  const auto symbol = [&](const char* name) { return Symbol(library, name); };
  return {.path = loaded->l_name,
          .version = version_of(library),
          .get_error_string = symbol("nvrtcGetErrorString"),
          .get_num_supported_archs = symbol("nvrtcGetNumSupportedArchs"),
          .get_supported_archs = symbol("nvrtcGetSupportedArchs"),
          .create_program = symbol("nvrtcCreateProgram"),
          .destroy_program = symbol("nvrtcDestroyProgram"),
          .add_name_expression = symbol("nvrtcAddNameExpression"),
          .compile_program = symbol("nvrtcCompileProgram"),
          .get_lowered_name = symbol("nvrtcGetLoweredName"),
          .get_log_size = symbol("nvrtcGetProgramLogSize"),
          .get_log = symbol("nvrtcGetProgramLog"),
          .get_cubin_size = symbol("nvrtcGetCUBINSize"),
          .get_cubin = symbol("nvrtcGetCUBIN"),
          .get_ptx_size = symbol("nvrtcGetPTXSize"),
          .get_ptx = symbol("nvrtcGetPTX")};
}

// NVRTC opens its second half by name alone, and not every wheel's NVRTC looks beside itself.
void open_builtins(const Nvrtc& compiler) {
  const std::string name = "libnvrtc-builtins.so." + spell_cuda_version(compiler.version);
  dlopen((compiler.path.parent_path() / name).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

[[noreturn]] void throw_not_found(int newest_major, const std::string& rejected) {
  const std::string chosen = environment("TILEWISE_NVRTC");
  const std::string package = newest_major == 12
                                  ? "nvidia-cuda-nvrtc-cu12>=12.4"
                                  : "nvidia-cuda-nvrtc==" + std::to_string(newest_major) + ".*";
  throw DeviceError("GPU kernels need NVRTC " + spell_cuda_version(kOldestCuda) + " to " +
                    std::to_string(newest_major) + ".x, and none was found" +
                    (chosen.empty() ? "" : " at TILEWISE_NVRTC=" + chosen) + "." + rejected +
                    " Install it with `pip install \"" + package +
                    "\"`, or set CUDA_HOME to a CUDA toolkit.");
}

Nvrtc search() {
  // A driver runs what any compiler up to its own major version makes.
  const int driver_major = driver_version() / 1000;
  const int newest_major = driver_major >= kOldestMajor ? driver_major : kMajorWithoutDriver;
  std::string rejected;
  for (const Candidate& candidate : candidates(newest_major)) {
    const int flags = RTLD_LAZY | RTLD_LOCAL | (candidate.only_if_loaded ? RTLD_NOLOAD : 0);
    void* library = dlopen(candidate.path.c_str(), flags);
    if (library == nullptr) continue;
    const int version = version_of(library);
    if (version >= kOldestCuda && version / 1000 <= newest_major) {
      Nvrtc compiler = bind(library);
      open_builtins(compiler);
      return compiler;
    }
    rejected += " " + candidate.path.string() + " is " + spell_cuda_version(version) + ".";
    dlclose(library);
  }
  throw_not_found(newest_major, rejected);
}

}  // namespace

const Nvrtc& nvrtc() {
  static const auto* const found = new Nvrtc(search());
  return *found;
}

}  // namespace tilewise::cuda

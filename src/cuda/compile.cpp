// From a kernel's name to its machine code.
#include <algorithm>
#include <string>
#include <system_error>
#include <vector>

#include "cuda/driver.h"
#include "cuda/embedded.h"
#include "cuda/nvrtc.h"
#include "cuda/runtime.h"
#include "cuda/sanitizer.h"
#include "tilewise/error.h"

namespace tilewise::cuda {
namespace {

void check_nvrtc(nvrtcResult status, const char* action) {
  if (status == NVRTC_SUCCESS) return;
  throw DeviceError(std::string("NVRTC could not ") + action + ": " +
                    nvrtc().get_error_string(status) + ".");
}

struct Target {
  int capability;
  bool ptx;  // The GPU is newer than the compiler, so the driver must finish the job.
};

Target choose_target(int capability) {
  int count = 0;
  check_nvrtc(nvrtc().get_num_supported_archs(&count), "count its targets");
  std::vector<int> known(count);
  check_nvrtc(nvrtc().get_supported_archs(known.data()), "list its targets");
  std::erase_if(known, [&](int other) { return other > capability; });
  if (known.empty()) {
    throw UnsupportedError("NVRTC " + spell_cuda_version(nvrtc().version) +
                           " cannot compile for sm_" + std::to_string(capability) + ".");
  }
  const int nearest = std::ranges::max(known);
  return {nearest, nearest != capability};
}

std::vector<std::string> options_for(Target target) {
  std::vector<std::string> options{"-std=c++20", "-default-device", "-prec-div=false",
                                   "-no-source-include"};
  const std::string number = std::to_string(target.capability);
  if (target.ptx) {
    options.push_back("-arch=compute_" + number);
  } else {
    // Only sm_90a has Hopper's wgmma.
    options.push_back("-arch=sm_" + number + (target.capability == 90 ? "a" : ""));
    options.emplace_back("--ptxas-options=-v");
  }
  // From 12.9 NVRTC keeps a cache of its own, which starts CUDA and drops the assembler's report.
  if (nvrtc().version >= 12090) options.emplace_back("-no-cache");
  if (under_sanitizer()) options.insert(options.end(), {"-lineinfo", "-DTILEWISE_SANITIZER"});
  return options;
}

class Program {
 public:
  explicit Program(const std::string& source) {
    std::vector<const char*> texts;
    std::vector<const char*> names;
    for (const EmbeddedFile& file : embedded_files()) {
      texts.push_back(file.text);
      names.push_back(file.name);
    }
    check_nvrtc(nvrtc().create_program(&handle_, source.c_str(), "tilewise.cu",
                                       static_cast<int>(texts.size()), texts.data(), names.data()),
                "create a program");
  }
  ~Program() { nvrtc().destroy_program(&handle_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  nvrtcProgram handle() const { return handle_; }

  nvrtcResult build(const std::vector<std::string>& options) const {
    std::vector<const char*> words(options.size());
    std::ranges::transform(options, words.begin(), [](const auto& word) { return word.c_str(); });
    return nvrtc().compile_program(handle_, static_cast<int>(words.size()), words.data());
  }

  std::string read(nvrtcResult (*get_size)(nvrtcProgram, std::size_t*),
                   nvrtcResult (*get)(nvrtcProgram, char*)) const {
    std::size_t size = 0;
    check_nvrtc(get_size(handle_, &size), "measure its output");
    std::string bytes(size, '\0');
    check_nvrtc(get(handle_, bytes.data()), "return its output");
    return bytes;
  }

 private:
  nvrtcProgram handle_ = nullptr;
};

}  // namespace

Compiled compile(const KernelName& name, int compute_capability) {
  const Nvrtc& compiler = nvrtc();
  const Target target = choose_target(compute_capability);
  const Program program(name.prelude + "#include \"" + name.header + "\"\n");
  check_nvrtc(compiler.add_name_expression(program.handle(), name.expression.c_str()),
              "name a kernel");

  const nvrtcResult status = program.build(options_for(target));
  std::string log = program.read(compiler.get_log_size, compiler.get_log);
  std::erase(log, '\0');
  if (status != NVRTC_SUCCESS) {
    throw DeviceError("NVRTC " + spell_cuda_version(compiler.version) + " could not compile " +
                      name.expression + ": " + compiler.get_error_string(status) + "\n" + log);
  }

  const char* symbol = nullptr;
  check_nvrtc(compiler.get_lowered_name(program.handle(), name.expression.c_str(), &symbol),
              "find a kernel's symbol");
  return {.image = target.ptx ? program.read(compiler.get_ptx_size, compiler.get_ptx)
                              : program.read(compiler.get_cubin_size, compiler.get_cubin),
          .symbol = symbol,
          .log = log};
}

std::string compilation_key(const KernelName& name, int compute_capability) {
  // NVRTC does not tell its patch level. Its size does.
  std::error_code ignored;
  std::string key = "NVRTC " + spell_cuda_version(nvrtc().version) + " of " +
                    std::to_string(std::filesystem::file_size(nvrtc().path, ignored)) + " bytes\n";
  for (const std::string& option : options_for(choose_target(compute_capability))) {
    key += option + '\n';
  }
  return key.append(embedded_digest()) + '\n' + name.header + '\n' + name.expression + '\n' +
         name.prelude;
}

}  // namespace tilewise::cuda

#include "call.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

namespace tilewise::python {
namespace {

// Takes the items of a tuple in order. The names are the user's, for error messages.
class Reader {
 public:
  Reader(const Library& library, const nb::tuple& items, bool heads_first = false)
      : library_(library), items_(items), heads_first_(heads_first) {}

  Tensor tensor(const char* name) { return library_.view(next(), name); }

  Tensor optional_tensor(const char* name) { return skip_none() ? Tensor{} : tensor(name); }

  // A tensor with a row for each token and head.
  Tensor rows(const char* name) {
    Tensor rows = tensor(name);
    if (heads_first_ && rows.rank >= 3) {
      std::swap(rows.shape[rows.rank - 2], rows.shape[rows.rank - 3]);
      std::swap(rows.strides[rows.rank - 2], rows.strides[rows.rank - 3]);
    }
    return rows;
  }

  template <class Number>
  Number number(const char* name) {
    const nb::handle item = next();
    Number value{};
    if (nb::try_cast(item, value)) return value;
    const std::string kind = std::is_integral_v<Number>
                                 ? "an integer of " + std::to_string(8 * sizeof(Number)) + " bits"
                                 : "a number";
    throw TypeError(complaint(name, kind, item));
  }

  template <class Number>
  std::optional<Number> optional_number(const char* name) {
    return skip_none() ? std::nullopt : std::optional(number<Number>(name));
  }

  bool flag() { return static_cast<bool>(nb::bool_(next())); }

  Alignment alignment(const char* name) {
    const nb::handle item = next();
    const auto is = [item](const char* text) {
      return nb::isinstance<nb::str>(item) &&
             PyUnicode_CompareWithASCIIString(item.ptr(), text) == 0;
    };
    if (is("bottom_right")) return Alignment::kBottomRight;
    if (is("top_left")) return Alignment::kTopLeft;
    throw ValueError(complaint(name, "'bottom_right' or 'top_left'", item));
  }

 private:
  static std::string complaint(const char* name, const std::string& expected, nb::handle item) {
    return std::string("attention: ") + name + " must be " + expected + ", but is " +
           nb::repr(item).c_str() + ".";
  }

  nb::handle peek() const {
    if (position_ == items_.size()) throw ValueError("attention: too few arguments.");
    return items_[position_];
  }

  nb::handle next() {
    const nb::handle item = peek();
    ++position_;
    return item;
  }

  bool skip_none() { return peek().is_none() && next(); }

  const Library& library_;
  const nb::tuple& items_;
  bool heads_first_;
  std::size_t position_ = 0;
};

struct CallOptions : Options {
  bool heads_first = false;
};

// In the order of the fields of tilewise._options.Options.
CallOptions read_options(Reader reader) {
  CallOptions options;
  options.scale = reader.optional_number<double>("scale");
  options.causal = reader.flag();
  options.window.left = reader.optional_number<std::int64_t>("window[0]");
  options.window.right = reader.optional_number<std::int64_t>("window[1]");
  options.softcap = reader.number<double>("softcap");
  options.dropout.rate = reader.number<double>("dropout_p");
  options.alignment = reader.alignment("align");
  options.chunk = reader.number<std::int64_t>("chunk");
  options.shard.query_offset = reader.number<std::int64_t>("query_offset");
  options.shard.key_offset = reader.number<std::int64_t>("key_offset");
  options.shard.head_offset = reader.number<std::int64_t>("head_offset");
  options.spare_multiprocessors = reader.number<int>("spare_multiprocessors");
  options.heads_first = reader.flag();
  options.sinks = reader.optional_tensor("sinks");
  options.alibi_slopes = reader.optional_tensor("alibi_slopes");
  options.dropout.state = reader.optional_tensor("dropout_seed");
  options.queries.offsets = reader.optional_tensor("cu_seqlens_q");
  options.keys.offsets = reader.optional_tensor("cu_seqlens_k");
  options.queries.lengths = reader.optional_tensor("seqused_q");
  options.keys.lengths = reader.optional_tensor("seqused_k");
  return options;
}

Inputs read_inputs(Reader& reader) {
  return {reader.rows("q"), reader.rows("k"), reader.rows("v")};
}

Outputs read_outputs(Reader& reader) {
  return {reader.rows("out"), reader.optional_tensor("lse"),
          reader.optional_tensor("lse_residual")};
}

// Finds a GPU call its stream and workspace, and runs it. The workspace is given back as soon as
// the work is queued, which is safe because its allocator reuses memory in stream order.
void run(const Library& library, nb::handle q, Device device, bool heads_first,
         const auto& workspace_bytes, const auto& call) try {
  Resources resources;
  nb::object workspace;
  if (device.kind == Device::Kind::kCuda) {
    resources.stream = library.current_stream(device);
    resources.workspace_bytes = workspace_bytes();
  }
  if (resources.workspace_bytes > 0) {
    workspace = library.allocate_workspace(q, resources.workspace_bytes);
    resources.workspace = library.view(workspace, "workspace").data;
  }
  const nb::gil_scoped_release unlocked;  // A GPU call may have to compile.
  call(resources);
} catch (const ValueError& error) {
  if (!heads_first) throw;
  throw ValueError(std::string(error.what()) +
                   " (The call had heads first; shapes are shown with tokens before heads.)");
}

}  // namespace

void forward(const Library& library, const nb::tuple& tensors, const nb::tuple& python_options) {
  const CallOptions options = read_options({library, python_options});
  Reader reader(library, tensors, options.heads_first);
  const Inputs inputs = read_inputs(reader);
  const Outputs outputs = read_outputs(reader);
  run(
      library, tensors[0], inputs.q.device, options.heads_first,
      [&] { return attention_workspace_bytes(inputs, outputs, options); },
      [&](const Resources& resources) { attention(inputs, outputs, options, resources); });
}

void backward(const Library& library, const nb::tuple& tensors, const nb::tuple& python_options) {
  const CallOptions options = read_options({library, python_options});
  Reader reader(library, tensors, options.heads_first);
  const Inputs inputs = read_inputs(reader);
  const Outputs outputs = read_outputs(reader);
  const OutputGradients given{reader.rows("grad_out"), reader.optional_tensor("grad_lse")};
  const InputGradients wanted{reader.rows("grad_q"), reader.rows("grad_k"), reader.rows("grad_v"),
                              reader.optional_tensor("grad_sinks"),
                              reader.optional_tensor("delta")};
  run(
      library, tensors[0], inputs.q.device, options.heads_first,
      [&] { return attention_backward_workspace_bytes(inputs, outputs, given, wanted, options); },
      [&](const Resources& resources) {
        attention_backward(inputs, outputs, given, wanted, options, resources);
      });
}

}  // namespace tilewise::python

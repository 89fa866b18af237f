#include "arguments.h"

#include <optional>
#include <string>
#include <type_traits>
#include <utility>

namespace tilewise::python {
namespace {

template <class Exception>
[[noreturn]] void complain(const char* name, const std::string& expected, nb::handle item) {
  refuse<Exception>(name, " must be ", expected, ", but is ", nb::repr(item).c_str(), ".");
}

template <class Number>
Number to_number(nb::handle item, const char* name) {
  Number value{};
  if (nb::try_cast(item, value)) return value;
  const std::string integer = "an integer of " + spell(8 * sizeof(Number)) + " bits";
  complain<TypeError>(name, std::is_integral_v<Number> ? integer : "a number", item);
}

Array read_array(const Library& library, nb::handle object, const char* name) {
  return {object, library.view(object, name)};
}

}  // namespace

// Takes the items of a tuple in order. The names are the user's, for error messages.
class Arguments::Reader {
 public:
  Reader(const Arguments& arguments, Items items) : arguments_(arguments), items_(items) {}

  bool has_more() const { return position_ < items_.size(); }

  nb::handle next() {
    if (!has_more()) refuse("too few arguments.");
    return items_[position_++];
  }

  // Each leaves the tensor absent for None.
  void tensor(Tensor& tensor, const char* name) {
    if (const nb::handle item = next(); !item.is_none())
      tensor = arguments_.library_.view(item, name);
  }
  void rows(Tensor& rows, const char* name) {
    tensor(rows, name);
    if (rows) rows = arguments_.tokens_first(rows);
  }

  bool flag() { return is_truthy(next()); }

  template <class Number>
  Number number(const char* name) {
    return to_number<Number>(next(), name);
  }

  template <class Number>
  std::optional<Number> optional_number(const char* name) {
    const nb::handle item = next();
    return item.is_none() ? std::nullopt : std::optional(to_number<Number>(item, name));
  }

  template <class Number>
  std::vector<Number> numbers(const char* name) {
    std::vector<Number> values;
    for (const nb::handle item : nb::tuple(next())) values.push_back(to_number<Number>(item, name));
    return values;
  }

  // Whether the item is the second of two words.
  bool choice(const char* name, const char* first, const char* second) {
    const nb::handle item = next();
    const auto is = [item](const char* text) {
      return nb::isinstance<nb::str>(item) &&
             PyUnicode_CompareWithASCIIString(item.ptr(), text) == 0;
    };
    if (is(first)) return false;
    if (is(second)) return true;
    complain<ValueError>(name, std::string("'") + first + "' or '" + second + "'", item);
  }

  Functions functions() {
    const nb::handle text = next();
    if (text.is_none()) return {};
    return nb::cast<Functions>(nb::module_::import_("tilewise._functions").attr("load")(text));
  }

 private:
  const Arguments& arguments_;
  Items items_;
  std::size_t position_ = 0;
};

Arguments::Arguments(const Library& library, Items tensors, Items settings, Items cache)
    : q(read_array(library, tensors[0], "q")),
      k(read_array(library, tensors[1], "k")),
      v(read_array(library, tensors[2], "v")),
      library_(library) {
  Reader reader(*this, settings);
  read_options(reader);
  if (reader.has_more()) read_masks(reader);
  inputs.q = tokens_first(q.tensor);
  inputs.k = tokens_first(k.tensor);
  inputs.v = tokens_first(v.tensor);
  if (!cache.empty()) read_cache({*this, cache});
  if (q.tensor.dtype == DType::kFloat32 && q.tensor.device.kind == Device::Kind::kCuda &&
      options.precision == Precision::kFull && library.allows_tf32()) {
    options.precision = Precision::kTf32;
  }
}

void Arguments::read_options(Reader& reader) {
  options.scale = reader.optional_number<double>("scale");
  options.causal = reader.flag();
  options.window.left = reader.optional_number<std::int64_t>("window[0]");
  options.window.right = reader.optional_number<std::int64_t>("window[1]");
  options.softcap = reader.number<double>("softcap");
  options.dropout.rate = reader.number<double>("dropout_p");
  if (reader.choice("align", "bottom_right", "top_left")) options.alignment = Alignment::kTopLeft;
  options.chunk = reader.number<std::int64_t>("chunk");
  options.shard.query_offset = reader.number<std::int64_t>("query_offset");
  options.shard.key_offset = reader.number<std::int64_t>("key_offset");
  options.shard.head_offset = reader.number<std::int64_t>("head_offset");
  options.spare_multiprocessors = reader.number<int>("spare_multiprocessors");
  heads_first = reader.flag();
  options.key_splits = reader.number<int>("key_splits");
  options.batch_invariant = reader.flag();
  if (reader.choice("precision", "full", "8bit")) options.precision = Precision::kEightBit;
  reader.tensor(options.sinks, "sinks");
  reader.tensor(options.alibi_slopes, "alibi_slopes");
  if (const nb::handle seed = reader.next(); !seed.is_none())
    options.dropout.state = read_seed(seed);
  reader.tensor(options.queries.offsets, "cu_seqlens_q");
  reader.tensor(options.keys.offsets, "cu_seqlens_k");
  reader.tensor(options.queries.lengths, "seqused_q");
  reader.tensor(options.keys.lengths, "seqused_k");
}

void Arguments::read_masks(Reader& reader) {
  BlockMask& blocks = options.block_mask;
  blocks.block_queries = reader.number<std::int64_t>("block_size");
  blocks.block_keys = reader.number<std::int64_t>("block_size");
  reader.tensor(options.mask, "mask");
  reader.tensor(options.bias, "bias");
  reader.tensor(blocks.grid, "block_mask");
  reader.tensor(blocks.partial.counts, "kv_num_blocks");
  reader.tensor(blocks.partial.indices, "kv_indices");
  reader.tensor(blocks.full.counts, "full_kv_num_blocks");
  reader.tensor(blocks.full.indices, "full_kv_indices");
  options.functions = reader.functions();
  captured_reals_ = reader.numbers<double>("a captured real");
  captured_integers_ = reader.numbers<int>("a captured integer");
  while (reader.has_more()) reader.tensor(captured_tensors_.emplace_back(), "a captured tensor");
  options.captured = {captured_tensors_, captured_reals_, captured_integers_};
}

void Arguments::read_cache(Reader reader) {
  reader.tensor(options.cache.page_table, "page_table");
  reader.rows(options.append.k, "new_k");
  reader.rows(options.append.v, "new_v");
  reader.tensor(options.append.offsets, "cu_seqlens_new");
  reader.tensor(options.cache.entries, "cache_index");
  reader.tensor(options.cache.left_padding, "left_padding");
  reader.tensor(options.rotary.cos, "rotary_cos");
  reader.tensor(options.rotary.sin, "rotary_sin");
  reader.tensor(options.rotary.positions, "rotary_positions");
  options.rotary.interleaved = reader.flag();
  options.rotary.queries_advance = reader.flag();
  reader.rows(inputs.qv, "qv");
  reader.tensor(options.cache.k_descale, "k_descale");
  reader.tensor(options.cache.v_descale, "v_descale");
  reader.tensor(options.cache.q_descale, "q_descale");
}

// A pair of integers, one that stands for both, or an array.
Tensor Arguments::read_seed(nb::handle seed) {
  const bool is_pair = nb::isinstance<nb::tuple>(seed) && nb::len(seed) == 2;
  if (!is_pair && nb::hasattr(seed, "__dlpack__")) return library_.view(seed, "dropout_seed");
  if (!is_pair && PyIndex_Check(seed.ptr()) == 0)
    complain<TypeError>("dropout_seed", "an integer, a tuple of two or an array", seed);
  for (int i = 0; i < 2; ++i) {
    const nb::object item = is_pair ? nb::object(seed[i]) : nb::borrow(seed);
    std::uint64_t bits = 0;  // As of torch.seed().
    seed_[i] = nb::try_cast(item, bits) ? static_cast<std::int64_t>(bits)
                                        : to_number<std::int64_t>(item, "dropout_seed");
  }
  return Tensor::contiguous(seed_.data(), DType::kInt64, {2});
}

Tensor Arguments::tokens_first(Tensor tensor) const {
  if (heads_first && tensor.rank >= 3) {
    std::swap(tensor.shape[tensor.rank - 2], tensor.shape[tensor.rank - 3]);
    std::swap(tensor.strides[tensor.rank - 2], tensor.strides[tensor.rank - 3]);
  }
  return tensor;
}

}  // namespace tilewise::python

#include "cpu/elements.h"

#include <bit>

#include "cpu/threads.h"

namespace tilewise::cpu {
namespace {

double from_float16(u16 bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  double size = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? HUGE_VAL : std::nan("");
  return bits >> 15 != 0 ? -size : size;
}

void fill_row(const View& view, char* row, int dim, double value) {
  const i64 bytes = size_of(view.dtype);
  if (value == 0 && view.dim_stride == 1) {
    std::memset(row, 0, dim * bytes);
    return;
  }
  const auto single = static_cast<float>(value);
  const void* element = view.dtype == DType::kFloat64 ? static_cast<const void*>(&value) : &single;
  for (int i = 0; i < dim; ++i) std::memcpy(row + i * view.dim_stride * bytes, element, bytes);
}

}  // namespace

double read_head_value(const View& view, int sequence, int head) {
  const char* from = address(view, sequence, 0, head);
  switch (view.dtype) {
    case DType::kFloat16:
      return from_float16(read<u16>(from));
    case DType::kBFloat16:
      return std::bit_cast<float>(u32{read<u16>(from)} << 16);
    case DType::kFloat32:
      return read<float>(from);
    default:
      return read<double>(from);
  }
}

void fill_padding(const View& view, const Layout& layout, int batch, int heads, int dim,
                  double value) {
  if (!view || !layout.ragged()) return;
  const auto fill = [&](int sequence, Interval tokens) {
    for (int token = tokens.begin; token < tokens.end; ++token) {
      for (int head = 0; head < heads; ++head) {
        fill_row(view, address(view, sequence, token, head), dim, value);
      }
    }
  };
  if (layout.packed())
    fill(0, batch == 0 ? Interval{0, layout.tokens} : layout.padding_before_first());

  double tokens = 0;
  for (int i = 0; i < batch; ++i) tokens += layout.padding_after(i, batch).size();
  if (tokens == 0) return;
  run_workers(threads_for(tokens * heads * dim), batch, Deal::kInTurn, [&](TaskQueue& queue) {
    while (const auto task = queue.take()) {
      const auto sequence = static_cast<int>(*task);
      fill(sequence, layout.padding_after(sequence, batch));
    }
  });
}

}  // namespace tilewise::cpu

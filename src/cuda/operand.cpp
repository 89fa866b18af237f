#include "cuda/operand.h"

namespace tilewise::cuda {
namespace {

constexpr int kElementBytes = 2;
constexpr int kChunk = 8;                 // Elements in 16 bytes.
constexpr i64 kMaxStride = i64{1} << 39;  // The copy engine's limit, in elements.

}  // namespace

Operand::Operand(const View& view, const Layout& layout, int batch, int heads, int columns,
                 Workspace& workspace)
    : original_(view),
      view_(view),
      layout_(layout),
      batch_(batch),
      heads_(heads),
      columns_(columns) {
  if (!view || addressable()) return;
  view_.dim_stride = 1;
  view_.head_stride = round_up(columns, kChunk);
  view_.token_stride = heads * view_.head_stride;
  view_.batch_stride = layout.packed() ? 0 : layout.tokens * view_.token_stride;
  view_.data = workspace.take<u16>(entries() * layout.tokens * view_.token_stride);
}

bool Operand::addressable() const {
  const auto fits = [](i64 size, i64 stride) {
    return size == 1 || (stride >= 0 && stride < kMaxStride && stride % kChunk == 0);
  };
  return reinterpret_cast<std::uintptr_t>(view_.data) % (kChunk * kElementBytes) == 0 &&
         view_.dim_stride == 1 && columns_ % kChunk == 0 && fits(heads_, view_.head_stride) &&
         fits(layout_.tokens, view_.token_stride) && fits(entries(), view_.batch_stride);
}

void Operand::copy_in(const Queue& queue) const {
  copy(queue, original_, view_, round_up(columns_, kChunk));
}

void Operand::copy_out(const Queue& queue) const { copy(queue, view_, original_, columns_); }

void Operand::copy(const Queue& queue, const View& from, const View& to, int to_columns) const {
  if (from.data == to.data) return;
  const CopyParameters parameters{from,   to,       entries(), layout_.tokens,
                                  heads_, columns_, to_columns};
  const i64 threads = 8 * entries() * layout_.tokens * heads_;
  const i64 blocks = ceil_div<i64>(threads, CopyParameters::kThreads);
  queue.launch({Kernel::Job::kCopy}, lesser<i64>(blocks, i64{32} * queue.device().multiprocessors),
               &parameters);
}

Output Operand::output(int first_column) const {
  if (!view_) return {};
  Output output{view_, round_up(columns_, kChunk) - first_column};
  output.view.data = static_cast<u16*>(view_.data) + first_column;
  return output;
}

// See TensorMap for the last dimension. A tensor with no elements is only ever read out of bounds.
void Operand::encode(TensorMap& map, int rows, int first_column) const {
  const auto bytes = [&](i64 size, i64 stride) -> cuuint64_t {
    return view_ && size > 1 ? stride * kElementBytes : kChunk * kElementBytes;
  };
  const auto size = [](i64 count) -> cuuint64_t { return greater<i64>(count, 1); };
  const cuuint64_t row_bytes = bytes(layout_.tokens, view_.token_stride);
  const i64 slide = layout_.ragged() ? layout_.tokens : 0;
  const auto first = view_ ? reinterpret_cast<std::uintptr_t>(output(first_column).view.data) : 256;
  encode_tensor_map(&map,
                    {.base = reinterpret_cast<void*>(
                         first - slide * row_bytes),  // NOLINT(performance-no-int-to-ptr)
                     .rank = 5,
                     .sizes = {size(round_up(columns_, kChunk) - first_column),
                               size(layout_.tokens), size(heads_), size(batch_), size(slide + 1)},
                     .byte_strides = {row_bytes, bytes(heads_, view_.head_stride),
                                      bytes(batch_, view_.batch_stride), row_bytes},
                     .box = {kPanelColumns, static_cast<cuuint32_t>(rows), 1, 1, 1}});
}

}  // namespace tilewise::cuda

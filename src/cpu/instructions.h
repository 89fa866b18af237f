// User functions as the kernels run them: each instruction acts on a few keys of a whole panel.
#pragma once

#include "problem/programs.h"

namespace tilewise::cpu {

using Flag = int;  // A bool, 0 or 1, as wide as a float so that vectors of the two line up.

// Values as [key][query]: Flag, i64 or real.
struct Register {
  void* data = nullptr;
  ValueType type = ValueType::kReal;
  i64 stride = 0;           // 0: one row serves all keys.
  bool whole_tile = false;  // Otherwise it holds only the keys that are being run.
};

enum class Action : std::uint8_t {
  kOperate,   // `op` of the operands.
  kCopy,      // The operand.
  kSpread,    // Column i of the operand, in all of row i.
  kIndex,     // The second operand + `stride` * where the first lands along an axis of `size`.
  kLoad,      // The elements of `tensor` at the operand's offsets.
  kPackBits,  // Sets bit i % 32 of row i / 32 wherever row i of the operand is true.
};

struct Instruction {
  Action action = Action::kOperate;
  Op op = Op::kScore;
  Register* result = nullptr;
  const Register* operands[3] = {};
  i64 size = 0;
  i64 stride = 0;
  const void* tensor = nullptr;
  DType dtype = DType::kFloat32;
};

// The part of a tile to run. Columns are a multiple of kMaxLanes, and rows divide 32.
struct Slice {
  int first_row = 0;
  int rows = 0;
  int columns = 0;
};

}  // namespace tilewise::cpu

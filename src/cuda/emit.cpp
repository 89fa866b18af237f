#include "cuda/emit.h"

#include <algorithm>
#include <bit>
#include <string_view>

#include "problem/ranges.h"

namespace tilewise::cuda {
namespace {

using std::to_string;

// In a pattern, $0, $1 and $2 are the operands.
const char* exact_real_pattern(Op op) {
  switch (op) {
    case Op::kAbs:
      return "fabsf($0)";
    case Op::kFloor:
      return "floorf($0)";
    case Op::kExp:
      return "expf($0)";
    case Op::kExp2:
      return "exp2f($0)";
    case Op::kLog:
      return "logf($0)";
    case Op::kLog2:
      return "log2f($0)";
    case Op::kLog1p:
      return "log1pf($0)";
    case Op::kSqrt:
      return "__fsqrt_rn($0)";
    case Op::kTanh:
      return "tanhf($0)";
    case Op::kSigmoid:
      return "__frcp_rn(1 + expf(-$0))";
    case Op::kSin:
      return "sinpif($0 * 0.318309886f)";  // sinf needs a stack frame.
    case Op::kCos:
      return "cospif($0 * 0.318309886f)";
    case Op::kAtan:
      return "atanf($0)";
    case Op::kErf:
      return "erff($0)";
    case Op::kMultiply:
      return "__fmul_rn($0, $1)";
    case Op::kDivide:
      return "__fdiv_rn($0, $1)";
    case Op::kPower:
      return "powf($0, $1)";
    default:
      return nullptr;
  }
}

// Good to a few units in the last place, but for tanh, which has the 11 bits of softcap's.
const char* fast_real_pattern(Op op) {
  switch (op) {
    case Op::kExp:
      return "ptx::exp2($0 * ptx::kLog2E)";
    case Op::kExp2:
      return "ptx::exp2($0)";
    case Op::kLog:
      return "__logf($0)";
    case Op::kLog2:
      return "__log2f($0)";
    case Op::kTanh:
      return "ptx::tanh($0)";
    case Op::kSigmoid:
      return "__fdividef(1, 1 + ptx::exp2($0 * -ptx::kLog2E))";
    case Op::kMultiply:
      return "$0 * $1";
    case Op::kDivide:
      return "$0 / $1";
    default:
      return exact_real_pattern(op);
  }
}

const char* wrapping_pattern(Op op) {
  switch (op) {
    case Op::kNegate:
      return "wrapping_subtract(0, $0)";
    case Op::kAbs:
      return "$0 < 0 ? wrapping_subtract(0, $0) : $0";
    case Op::kAdd:
      return "wrapping_add($0, $1)";
    case Op::kSubtract:
      return "wrapping_subtract($0, $1)";
    case Op::kMultiply:
      return "wrapping_multiply($0, $1)";
    default:
      return nullptr;
  }
}

const char* plain_pattern(Op op, ValueType operands) {
  switch (op) {
    case Op::kToBool:
      return "$0 != 0";
    case Op::kToInteger:
      return operands == ValueType::kReal ? "to_integer($0)" : "$0";
    case Op::kToReal:
      return "float($0)";
    case Op::kNot:
      return operands == ValueType::kBool ? "!$0" : "~$0";
    case Op::kNegate:
      return "-$0";
    case Op::kAbs:
      return "$0 < 0 ? -$0 : $0";
    case Op::kAdd:
      return "$0 + $1";
    case Op::kSubtract:
      return "$0 - $1";
    case Op::kMultiply:
      return "$0 * $1";
    case Op::kFloorDivide:
      return "floor_divide($0, $1)";
    case Op::kRemainder:
      return "floor_remainder($0, $1)";
    case Op::kMinimum:
      return "minimum($0, $1)";
    case Op::kMaximum:
      return "maximum($0, $1)";
    case Op::kLess:
      return "$0 < $1";
    case Op::kLessEqual:
      return "$0 <= $1";
    case Op::kEqual:
      return "$0 == $1";
    case Op::kNotEqual:
      return "$0 != $1";
    case Op::kAnd:
      return "$0 & $1";
    case Op::kOr:
      return "$0 | $1";
    case Op::kXor:
      return "$0 ^ $1";
    case Op::kShiftLeft:
      return "shift_left($0, $1)";
    case Op::kShiftRight:
      return "shift_right($0, $1)";
    default:
      return "$0 ? $1 : $2";
  }
}

// $0 is the tensor's data, and $1 the offset.
const char* load_pattern(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return "ptx::widen<DType::kFloat16>(__ldg((const u16*)$0 + $1))";
    case DType::kBFloat16:
      return "ptx::widen<DType::kBFloat16>(__ldg((const u16*)$0 + $1))";
    case DType::kFloat32:
      return "__ldg((const float*)$0 + $1)";
    case DType::kFloat64:
      return "float(__ldg((const double*)$0 + $1))";
    case DType::kInt32:
      return "__ldg((const int*)$0 + $1)";
    case DType::kInt64:
      return "__ldg((const i64*)$0 + $1)";
    default:
      return "__ldg((const unsigned char*)$0 + $1) != 0";
  }
}

std::string fill(std::string_view pattern, const std::vector<std::string>& operands) {
  std::string text;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] == '$') {
      text += operands[pattern[++i] - '0'];
    } else {
      text += pattern[i];
    }
  }
  return text;
}

std::string name_of(int place) { return "v" + to_string(place); }
std::string tensor_of(const Step& gather) { return "c.tensors[" + to_string(gather.integer) + "]"; }

// One statement for each step. The compiler hoists, and shares what the functions have in common.
class Body {
 public:
  Body(const Program& program, const Programs& programs, bool large_captures)
      : program_(program),
        programs_(programs),
        offset_type_(large_captures ? "i64" : "int"),
        ranges_(integer_ranges(program, programs)),
        exact_(program.steps.size()) {
    // A last bit can decide a comparison or a floor, so what leads to one is computed exactly.
    for (int place = size() - 1; place >= 0; --place) {
      const Step& step = program.steps[place];
      if (!exact_[place] && step.type == ValueType::kReal && step.op != Op::kFloor) continue;
      for (const int operand : step.inputs()) exact_[operand] = true;
    }
  }

  std::string returning(int result, const char* if_empty) const {
    return steps() + "    return " + (program_ ? name_of(result) : if_empty) + ";\n";
  }

  std::string adding_gradients() const {
    if (program_.scatters.empty()) return {};
    std::string text = "    if (grad == 0) return;\n" + steps();
    for (const Scatter& scatter : program_.scatters) {
      const Step& gather = program_.steps[scatter.gather];
      const std::string tensor = tensor_of(gather);
      std::string offset = offset_type_ + "(0)";
      for (int axis = 0; axis < gather.arity; ++axis) {
        offset = fill("($0 * $1.sizes[$2] + $3)",
                      {offset, tensor, to_string(axis), place_along(gather, axis)});
      }
      text +=
          fill("    if ($0.gradient && $2 != 0) atomicAdd((float*)$0.gradient + $1, grad * $2);\n",
               {tensor, offset, name_of(scatter.derivative)});
    }
    return text;
  }

  // A kernel would hold some 200 copies of it, and a long one would take minutes to compile.
  bool is_worth_inlining() const {
    constexpr int kLibraryCallSteps = 12;
    constexpr int kMostSteps = 56;
    int length = size();
    for (int place = 0; place < size(); ++place)
      if (is_library_call(place)) length += kLibraryCallSteps;
    return length <= kMostSteps;
  }

 private:
  bool is_library_call(int place) const {
    const Op op = program_.steps[place].op;
    if (op == Op::kFloorDivide || op == Op::kRemainder) return is_wide(place);
    if (op == Op::kMultiply || op == Op::kAbs || op == Op::kFloor) return false;
    if (exact_real_pattern(op) == nullptr) return false;
    return exact_[place] || std::string_view(fast_real_pattern(op)) == exact_real_pattern(op);
  }

  int size() const { return static_cast<int>(program_.steps.size()); }

  std::string steps() const {
    std::string text;
    for (int place = 0; place < size(); ++place) {
      text += fill("    const $0 $1 = $2;\n", {type_of(place), name_of(place), expression(place)});
    }
    return text;
  }

  bool is_wide(int place) const {
    return program_.steps[place].type == ValueType::kInteger && !ranges_[place].is_narrow();
  }

  const char* type_of(int place) const {
    if (is_wide(place)) return "i64";
    return std::array{"bool", "int", "float"}[static_cast<int>(program_.steps[place].type)];
  }

  std::string expression(int place) const {
    const Step& step = program_.steps[place];
    const std::string slot = "[" + to_string(step.integer) + "]";
    switch (step.op) {
      case Op::kScore:
        return "score";
      case Op::kBatch:
        return "batch";
      case Op::kHead:
        return "head";
      case Op::kQuery:
        return "query";
      case Op::kKey:
        return "key";
      case Op::kReal:
        return "__uint_as_float(" + to_string(std::bit_cast<u32>(static_cast<float>(step.real))) +
               "U)";
      case Op::kInteger:
        return "i64(" + to_string(static_cast<u64>(step.integer)) + "ULL)";
      case Op::kRealScalar:
        return "c.floats" + slot;
      case Op::kIntegerScalar:
        return "c.integers" + slot;
      case Op::kGather:
        return load(step);
      default:
        return operation(place);
    }
  }

  std::string operation(int place) const {
    const Step& step = program_.steps[place];
    const bool wide =
        is_wide(place) || std::ranges::any_of(step.inputs(), [&](int i) { return is_wide(i); });
    std::vector<std::string> operands;
    for (const int i : step.inputs()) {
      const bool widens = wide && program_.steps[i].type == ValueType::kInteger;
      operands.push_back(widens ? "i64(" + name_of(i) + ")" : name_of(i));
    }

    const char* pattern = nullptr;
    if (step.type == ValueType::kReal) {
      pattern = exact_[place] ? exact_real_pattern(step.op) : fast_real_pattern(step.op);
    } else if (wide) {
      pattern = wrapping_pattern(step.op);
    } else if (step.op == Op::kFloorDivide || step.op == Op::kRemainder) {
      if (ranges_[step.operands[0]].low >= 0 && ranges_[step.operands[1]].low > 0) {
        pattern = step.op == Op::kRemainder ? "u32($0) % u32($1)" : "u32($0) / u32($1)";
      }
    }
    if (pattern == nullptr) pattern = plain_pattern(step.op, program_.steps[step.operands[0]].type);
    return fill(pattern, operands);
  }

  std::string place_along(const Step& gather, int axis) const {
    const int index = gather.operands[axis];
    const bool never_wraps = !is_wide(index) && ranges_[index].low >= 0;
    return fill(never_wraps ? "int(lesser<u32>($2, $0.sizes[$1] - 1))" : "$0.place($1, $2)",
                {tensor_of(gather), to_string(axis), name_of(index)});
  }

  std::string load(const Step& gather) const {
    const std::string tensor = tensor_of(gather);
    std::string offset = "0";
    for (int axis = 0; axis < gather.arity; ++axis) {
      offset += fill(" + $0 * $1($2.strides[$3])",
                     {place_along(gather, axis), offset_type_, tensor, to_string(axis)});
    }
    return fill(load_pattern(programs_.tensors[gather.integer].dtype),
                {tensor + ".data", "(" + offset + ")"});
  }

  const Program& program_;
  const Programs& programs_;
  std::string offset_type_;
  std::vector<Range> ranges_;
  std::vector<bool> exact_;
};

}  // namespace

std::string emit_user_functions(const Programs& programs, bool large_captures) {
  const Body mask(programs.mask, programs, large_captures);
  const Body score(programs.score, programs, large_captures);
  const Body slope(programs.slope, programs, large_captures);
  const Body gradients(programs.gradients, programs, large_captures);
  const auto member = [](const Body& body, const char* head, const char* parameters,
                         const std::string& statements) {
    return fill(
        "  static __device__ $0 $1(const Captures& c, $2int batch, int head, int query, "
        "int key) {\n$3  }\n",
        {body.is_worth_inlining() ? "__forceinline__" : "__noinline__", head, parameters,
         statements});
  };
  return "#include \"kernels/ptx/math.cuh\"\n#include \"rules/functions.h\"\n"
         "namespace tilewise {\nstruct UserFunctions {\n" +
         member(mask, "bool visible", "", mask.returning(programs.mask.value, "true")) +
         member(score, "float score", "float score, ",
                score.returning(programs.score.value, "score")) +
         member(slope, "float slope", "float score, ", slope.returning(programs.slope.slope, "1")) +
         member(gradients, "void add_gradients", "float score, float grad, ",
                gradients.adding_gradients()) +
         "};\n}  // namespace tilewise\n";
}

}  // namespace tilewise::cuda

// The instructions of user functions. Each is a loop of one vector's length, over plain numbers,
// which the compiler turns into vector instructions.
#pragma once

#include <cmath>

#include "cpu/instructions.h"
#include "cpu/kernels.h"
#include "cpu/vector/math.h"

namespace tilewise::cpu {

template <class V>
class Execution {
  using Real = typename V::Real;
  using Vec = typename V::Vec;

 public:
  static void run(const Instruction* instructions, int count, Slice slice) {
    for (int i = 0; i < count; ++i) Execution(instructions[i], slice).act();
  }

 private:
  Execution(const Instruction& instruction, Slice slice) : now_(instruction), slice_(slice) {}

  template <class T>
  TILEWISE_INLINE Matrix<T> matrix(const Register* place) const {
    const Matrix<T> whole{static_cast<T*>(place->data), place->stride};
    return place->whole_tile ? whole.from(slice_.first_row) : whole;
  }

  // Calls visit(result, operands...) with pointers to each run of kWidth values.
  template <int kWidth, class Out, class... In, class Visit>
  TILEWISE_INLINE void for_each_run(Visit visit) const {
    const auto loop = [&, slice = slice_](Matrix<Out> out, Matrix<In>... in)
                          TILEWISE_INLINE_LAMBDA {
                            for (int row = 0; row < slice.rows; ++row) {
                              for (int column = 0; column < slice.columns; column += kWidth) {
                                visit(out[row] + column, in[row] + column...);
                              }
                            }
                          };
    [&]<std::size_t... kPlace>(std::index_sequence<kPlace...>) TILEWISE_INLINE_LAMBDA {
      loop(matrix<Out>(now_.result), matrix<In>(now_.operands[kPlace])...);
    }(std::index_sequence_for<In...>{});
  }

  template <class Out, class... In, class Function>
  [[gnu::noinline]] void map(Function function) const {
    for_each_run<kMaxLanes, Out, In...>([=](Out* out, const In*... in) TILEWISE_INLINE_LAMBDA {
#pragma omp simd
      for (int i = 0; i < kMaxLanes; ++i) out[i] = static_cast<Out>(function(in[i]...));
    });
  }

  template <class Function>
  [[gnu::noinline]] void map_vectors(Function function) const {
    for_each_run<V::kLanes, Real, Real>(
        [=](Real* out, const Real* in) { V::store(out, function(V::load(in))); });
  }

  // Calls visit(a zero of that type).
  template <class Visit>
  static void with_type(const Register* place, Visit visit) {
    if (place->type == ValueType::kReal) return visit(Real{});
    if (place->type == ValueType::kInteger) return visit(i64{});
    visit(Flag{});
  }

  void act() const {
    switch (now_.action) {
      case Action::kCopy:
        return with_type(now_.result, [&]<class T>(T) { map<T, T>([](T a) { return a; }); });
      case Action::kSpread:
        return with_type(now_.result, [&]<class T>(T) { spread<T>(); });
      case Action::kIndex:
        return map<i64, i64, i64>([size = now_.size, stride = now_.stride](i64 index, i64 sum) {
          return sum + stride * place_along(index, size);
        });
      case Action::kLoad:
        return load();
      case Action::kPackBits:
        return pack_bits();
      default:
        const Register* last = now_.operands[now_.op == Op::kWhere ? 2 : 0];
        return with_type(last, [&]<class T>(T) { operate<T>(); });
    }
  }

  template <class T>
  void spread() const {
    const T* by_key = static_cast<const T*>(now_.operands[0]->data) + slice_.first_row;
    const Matrix<T> out = matrix<T>(now_.result);
    for (int row = 0, rows = slice_.rows; row < rows; ++row) {
      const T value = by_key[row];
#pragma omp simd
      for (int i = 0; i < kPanelRows; ++i) out[row][i] = value;
    }
  }

  void pack_bits() const {
    using Bits = typename V::Bits;
    const Matrix<Flag> flags = matrix<Flag>(now_.operands[0]);
    u32* words = static_cast<u32*>(now_.result->data) + slice_.first_row / 32 * kPanelRows;
    for (int column = 0; column < slice_.columns; column += V::kLanes) {
      Bits bits = V::template load<Bits>(words + column);
      for (int row = 0; row < slice_.rows; ++row) {
        bits |= V::template load<Bits>(flags[row] + column) << (slice_.first_row + row) % 32;
      }
      V::store(words + column, bits);
    }
  }

  template <class Out, class Stored, class Convert>
  void load_as(Convert convert) const {
    map<Out, i64>([convert, tensor = static_cast<const char*>(now_.tensor)](i64 offset) {
      return convert(V::template load<Stored>(tensor + offset * i64{sizeof(Stored)}));
    });
  }

  void load() const {
    const auto same = [](auto x) { return x; };
    switch (now_.dtype) {
      case DType::kBool:
        return load_as<Flag, unsigned char>([](unsigned char x) { return x != 0; });
      case DType::kInt32:
        return load_as<i64, int>(same);
      case DType::kInt64:
        return load_as<i64, i64>(same);
      case DType::kFloat32:
        return load_as<Real, float>(same);
      case DType::kFloat64:
        return load_as<Real, double>(same);
      case DType::kBFloat16:
        return load_as<Real, u16>([](u32 bits) { return V::template as<float>(bits << 16); });
      default:  // A float16's bits, moved into a float, are worth 2^-112 of their value.
        return load_as<Real, u16>([](u32 bits) {
          const u32 top = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
          return V::template as<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | top) *
                 0x1p112F;
        });
    }
  }

  template <class T>
  void operate() const {
    constexpr bool kIsFlag = std::is_same_v<T, Flag>;
    switch (now_.op) {
      case Op::kWhere:
        return map<T, Flag, T, T>([](Flag condition, T a, T b) { return condition != 0 ? a : b; });
      case Op::kToBool:
        return map<Flag, T>([](T a) { return a != 0; });
      case Op::kToReal:
        return map<Real, T>([](T a) { return a; });
      default:
        break;
    }
    if constexpr (std::is_integral_v<T>) {
      if (now_.op == Op::kToInteger) return map<i64, T>([](T a) { return a; });
      if (now_.op == Op::kNot) return map<T, T>([](T a) { return a ^ (kIsFlag ? 1 : -1); });
      if (now_.op == Op::kAnd) return map<T, T, T>([](T a, T b) { return a & b; });
      if (now_.op == Op::kOr) return map<T, T, T>([](T a, T b) { return a | b; });
      if (now_.op == Op::kXor) return map<T, T, T>([](T a, T b) { return a ^ b; });
    }
    if constexpr (!kIsFlag) on_numbers<T>();
  }

  template <class T>
  void on_numbers() const {
    switch (now_.op) {
      case Op::kMinimum:
        return map<T, T, T>([](T a, T b) { return minimum(a, b); });
      case Op::kMaximum:
        return map<T, T, T>([](T a, T b) { return maximum(a, b); });
      case Op::kLess:
        return map<Flag, T, T>([](T a, T b) { return a < b; });
      case Op::kLessEqual:
        return map<Flag, T, T>([](T a, T b) { return a <= b; });
      case Op::kEqual:
        return map<Flag, T, T>([](T a, T b) { return a == b; });
      case Op::kNotEqual:
        return map<Flag, T, T>([](T a, T b) { return a != b; });
      default:
        return std::is_integral_v<T> ? on_integers() : on_reals();
    }
  }

  void on_integers() const {
    const auto binary = [&](auto function) { map<i64, i64, i64>(function); };
    switch (now_.op) {
      case Op::kNegate:
        return map<i64, i64>([](i64 a) { return wrapping_subtract(0, a); });
      case Op::kAbs:
        return map<i64, i64>([](i64 a) { return a < 0 ? wrapping_subtract(0, a) : a; });
      case Op::kAdd:
        return binary([](i64 a, i64 b) { return wrapping_add(a, b); });
      case Op::kSubtract:
        return binary([](i64 a, i64 b) { return wrapping_subtract(a, b); });
      case Op::kMultiply:
        return binary([](i64 a, i64 b) { return wrapping_multiply(a, b); });
      case Op::kShiftLeft:
        return binary([](i64 a, i64 b) { return shift_left(a, b); });
      case Op::kShiftRight:
        return binary([](i64 a, i64 b) { return shift_right(a, b); });
      default:
        return divide_integers(now_.op == Op::kRemainder);
    }
  }

  // No vector unit divides integers. Where they are small, a double's quotient has the same floor.
  [[gnu::noinline]] void divide_integers(bool wants_remainder) const {
    for_each_run<kMaxLanes, i64, i64, i64>([=](i64* out, const i64* a, const i64* b) {
      u64 large = 0;
#pragma omp simd reduction(| : large)
      for (int i = 0; i < kMaxLanes; ++i)
        large |= (u64(a[i]) + (1U << 30)) | (u64(b[i]) - 1) | u64(b[i]);
      if (large >> 31 != 0) {
        for (int i = 0; i < kMaxLanes; ++i) {
          out[i] = wants_remainder ? floor_remainder(a[i], b[i]) : floor_divide(a[i], b[i]);
        }
        return;
      }
#pragma omp simd
      for (int i = 0; i < kMaxLanes; ++i) {
        const auto x = static_cast<double>(static_cast<int>(a[i]));
        const auto y = static_cast<double>(static_cast<int>(b[i]));
        const double quotient = std::floor(x / y);
        out[i] = static_cast<int>(wants_remainder ? x - y * quotient : quotient);
      }
    });
  }

  void on_reals() const {
    const auto unary = [&](auto function) { map<Real, Real>(function); };
    const auto binary = [&](auto function) { map<Real, Real, Real>(function); };
    switch (now_.op) {
      case Op::kToInteger:
        return map<i64, Real>([](Real a) { return to_integer(a); });
      case Op::kNegate:
        return unary([](Real a) { return -a; });
      case Op::kAbs:
        return unary([](Real a) { return std::abs(a); });
      case Op::kFloor:
        return unary([](Real a) { return std::floor(a); });
      case Op::kSqrt:
        return unary([](Real a) { return std::sqrt(a); });
      case Op::kAdd:
        return binary([](Real a, Real b) { return a + b; });
      case Op::kSubtract:
        return binary([](Real a, Real b) { return a - b; });
      case Op::kMultiply:
        return binary([](Real a, Real b) { return a * b; });
      case Op::kDivide:
        return binary([](Real a, Real b) { return a / b; });
      default:
        return transcend();
    }
  }

  // The rarer ones are the C library's, a value at a time.
  void transcend() const {
    const auto unary = [&](auto function) { map<Real, Real>(function); };
    switch (now_.op) {
      case Op::kExp:
        return map_vectors([](Vec a) { return exp<V>(a); });
      case Op::kExp2:
        return map_vectors([](Vec a) { return exp2<V>(a); });
      case Op::kTanh:
        return map_vectors([](Vec a) { return tanh<V>(a); });
      case Op::kSigmoid:
        return map_vectors([](Vec a) { return 1 / (1 + exp<V>(-a)); });
      case Op::kLog:
        return map_vectors([](Vec a) { return log<V>(a, Base::kE); });
      case Op::kLog2:
        return map_vectors([](Vec a) { return log<V>(a, Base::kTwo); });
      case Op::kLog1p:
        return map_vectors([](Vec a) { return log1p<V>(a); });
      case Op::kSin:
        return unary([](Real a) { return std::sin(a); });
      case Op::kCos:
        return unary([](Real a) { return std::cos(a); });
      case Op::kAtan:
        return unary([](Real a) { return std::atan(a); });
      case Op::kErf:
        return unary([](Real a) { return std::erf(a); });
      default:
        return map<Real, Real, Real>([](Real a, Real b) { return std::pow(a, b); });
    }
  }

  const Instruction& now_;
  Slice slice_;
};

}  // namespace tilewise::cpu

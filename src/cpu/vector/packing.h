// Between the caller's tensors and the tiles. Only here do types, strides and ragged ends matter.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/vectors.h"

namespace tilewise::cpu {

// How a vector of one element type is read and written.
template <class V, DType kDType>
struct Element {
  using Vec = typename V::Vec;
  static constexpr i64 kBytes = size_of(kDType);
  using Stored = std::conditional_t<kBytes == 1, typename V::Bytes,
                                    std::conditional_t<kBytes == 2, typename V::Halves, Vec>>;

  TILEWISE_INLINE static Vec decode(Stored x) {
    if constexpr (kDType == DType::kBFloat16) {
      return V::from_bfloat16(x);
    } else if constexpr (kDType == DType::kFloat16) {
      return V::from_float16(x);
    } else if constexpr (kDType == DType::kFloat8E4M3) {
      return V::from_float8(x);
    } else {
      return x;
    }
  }

  TILEWISE_INLINE static Stored encode(Vec x) {
    if constexpr (kDType == DType::kBFloat16) {
      return V::to_bfloat16(x);
    } else if constexpr (kDType == DType::kFloat16) {
      return V::to_float16(x);
    } else {
      return x;
    }
  }

  TILEWISE_INLINE static Stored load(const char* row, int column) {
    return V::template load<Stored>(row + column * kBytes);
  }

  // The end of a contiguous row, which is less than a vector.
  TILEWISE_INLINE static Stored load_end(const char* row, int column, int dim) {
    return V::template load_start<Stored>(row + column * kBytes, (dim - column) * kBytes);
  }

  // How many columns can be moved as whole vectors. The rest go one element at a time.
  static int whole_columns(const Rows& rows) {
    return rows.dim_stride == 1 ? rows.dim - rows.dim % V::kLanes : 0;
  }

  // Zeros lie past the last row and the last column.
  [[gnu::noinline]] static Stored gather(const Rows& rows, int row, int column) {
    const int count = row < rows.count ? lesser(V::kLanes, rows.dim - column) : 0;
    if (count <= 0) return Stored{};
    if (rows.dim_stride == 1) return load_end(rows.starts[row], column, column + count);
    char bytes[sizeof(Stored)] = {};
    for (int i = 0; i < count; ++i) {
      std::memcpy(bytes + i * kBytes, address(rows, row, column + i), kBytes);
    }
    return V::template load<Stored>(bytes);
  }

  [[gnu::noinline]] static void scatter(const Rows& rows, int row, int column, Stored x) {
    char bytes[sizeof(Stored)];
    V::store(bytes, x);
    if (rows.dim_stride == 1) {
      std::memcpy(address(rows, row, column), bytes, (rows.dim - column) * kBytes);
      return;
    }
    for (int i = 0; i < lesser(V::kLanes, rows.dim - column); ++i) {
      std::memcpy(address(rows, row, column + i), bytes + i * kBytes, kBytes);
    }
  }

  // Calls visit(row, column, stored...) for every `kRun` vectors of so many rows, padded to kRun
  // times kMaxLanes columns.
  template <int kRun, class Visit>
  TILEWISE_INLINE static void read(const Rows& rows, int count, Visit visit) {
    constexpr int kStep = kRun * V::kLanes;
    char* const* const starts = rows.starts;  // Copies, which no store can alias.
    const int present = lesser(rows.count, count);
    const int whole = round_down(whole_columns(rows), kStep);
    const int width = round_up(rows.dim, kRun * kMaxLanes);
    const auto visit_run = [&](int row, int column, auto get) TILEWISE_INLINE_LAMBDA {
      if constexpr (kRun == 1) {
        visit(row, column, get(column));
      } else {
        visit(row, column, get(column), get(column + V::kLanes));
      }
    };
    for (int row = 0; row < present; ++row) {
      const char* start = starts[row];
      for (i64 column = 0; column < whole; column += kStep) {
        visit_run(row, column, [=](int at) { return load(start, at); });
      }
    }
    for (int row = whole < width ? 0 : present; row < count; ++row) {
      for (int column = row < present ? whole : 0; column < width; column += kStep) {
        visit_run(row, column, [&](int at) { return gather(rows, row, at); });
      }
    }
  }

  // Calls visit(row, column, stored, stored) for every vector of the two rows that share a word.
  template <class Visit>
  TILEWISE_INLINE static void read_pairs(const Rows& rows, int count, Visit visit) {
    char* const* const starts = rows.starts;
    const int present = rows.count;
    const int whole = whole_columns(rows);
    const int dim = rows.dim;
    for (int word = 0; 2 * word < count; ++word) {
      const int row = V::first_in_word(word);
      const int later = row + V::kPairSpacing;
      int column = 0;
      if (later < present) {
        const char* first = starts[row];
        const char* second = starts[later];
        for (; column < whole; column += V::kLanes) {
          visit(row, column, load(first, column), load(second, column));
        }
      }
      for (; column < dim; column += V::kLanes) {
        visit(row, column, gather(rows, row, column), gather(rows, later, column));
      }
    }
  }

  // One vector of each of the rows from `row` on.
  TILEWISE_INLINE static void read_square(const Rows& rows, int row, int column,
                                          Vec (&square)[V::kLanes]) {
    const bool is_whole = row + V::kLanes <= rows.count && column < whole_columns(rows);
    TILEWISE_UNROLL
    for (int i = 0; i < V::kLanes; ++i) {
      square[i] =
          decode(is_whole ? load(rows.starts[row + i], column) : gather(rows, row + i, column));
    }
  }

 private:
  static char* address(const Rows& rows, int row, int column) {
    return rows.starts[row] + column * rows.dim_stride * kBytes;
  }
};

// Calls visit(Element<V, dtype>{}).
template <class V, class Visit>
TILEWISE_INLINE void with_element(DType dtype, Visit visit) {
  if constexpr (sizeof(typename V::Real) == 8) {
    visit(Element<V, DType::kFloat64>{});
  } else if (dtype == DType::kBFloat16) {
    visit(Element<V, DType::kBFloat16>{});
  } else if (dtype == DType::kFloat16) {
    visit(Element<V, DType::kFloat16>{});
  } else {
    visit(Element<V, DType::kFloat32>{});
  }
}

// The same for keys and values, which may also be float8.
template <class V, class Visit>
TILEWISE_INLINE void with_key_element(DType dtype, Visit visit) {
  if constexpr (sizeof(typename V::Real) == 4) {
    if (dtype == DType::kFloat8E4M3) return visit(Element<V, DType::kFloat8E4M3>{});
  }
  with_element<V>(dtype, visit);
}

template <class V>
void pack_rows(const Rows& rows, int count, Matrix<typename V::Real> packed) {
  with_key_element<V>(rows.dtype, [&]<class E>(E) {
    E::template read<1>(rows, count, [=](int row, int column, auto x) TILEWISE_INLINE_LAMBDA {
      V::store(packed[row] + column, E::decode(x));
    });
  });
}

template <class V>
bool store_rows(Matrix<typename V::Real> from, const typename V::Real* factors, const Rows& rows) {
  using Vec = typename V::Vec;
  typename V::Real total = 0;
  with_element<V>(rows.dtype, [=, &rows, &total]<class E>(E) {
    char* const* const starts = rows.starts;  // Copies, which no store can alias.
    const int count = rows.count;
    const int whole = E::whole_columns(rows);
    // Stores wait for their cache lines one after another, so the lines are asked for early.
    constexpr int kBytesAhead = 2 << 10;
    const int rows_ahead = 2 + kBytesAhead / greater<i64>(whole * E::kBytes, 128);
    int fetched = 0;
    Vec zeros = {};  // Or NaN, once any result is not finite.
    for (int row = 0; row < count; ++row) {
      for (; fetched < lesser(row + rows_ahead, count); ++fetched) {
        for (i64 byte = 0; byte < whole * E::kBytes; byte += 64)
          V::prefetch_to_write(starts[fetched] + byte);
      }
      const Vec factor = V::splat(factors[row]);
      char* start = starts[row];
      Vec row_zeros = {};
      for (i64 column = 0; column < whole; column += V::kLanes) {
        const Vec exact = V::load(from[row] + column) * factor;
        row_zeros = V::fma(exact, Vec{}, row_zeros);
        V::store(start + column * E::kBytes, E::encode(exact));
      }
      zeros += row_zeros;
    }
    for (int row = 0; whole < rows.dim && row < count; ++row) {
      for (int column = whole; column < rows.dim; column += V::kLanes) {
        const Vec exact = V::load(from[row] + column) * factors[row];
        const int bytes = lesser(rows.dim - column, V::kLanes) * sizeof exact[0];
        zeros = V::fma(V::template load_start<Vec>(&exact, bytes), Vec{}, zeros);
        E::scatter(rows, row, column, E::encode(exact));
      }
    }
    for (int lane = 0; lane < V::kLanes; ++lane) total += zeros[lane];
  });
  return total == 0;
}

// Exchanges one digit of the rows' numbers with the same digit of the lanes'. It has kBase values,
// and is worth kUnit. Zipping the upper rows with the lower ones rotates the bits of the two digits
// by one place, so that takes log2(kBase) rounds.
template <class V, int kUnit, int kBase>
TILEWISE_INLINE void exchange_digits(typename V::Vec (&rows)[V::kLanes]) {
  constexpr int kHalf = kBase / 2 * kUnit;
  constexpr auto kZip = [](int to) {
    const int digit = to / kUnit % kBase;
    return to + (digit / 2 - digit) * kUnit + digit % 2 * V::kLanes;
  };
  constexpr int kRounds = std::countr_zero(unsigned{kBase});
  TILEWISE_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    typename V::Vec zipped[V::kLanes];
    TILEWISE_UNROLL
    for (int i = 0; i < V::kLanes; ++i) {
      if (kZip(i) >= V::kLanes) continue;
      const auto a = rows[kZip(i)];
      const auto b = rows[kZip(i) + kHalf];
      zipped[i] = V::shuffle(a, b, kZip);
      zipped[i + kUnit] = V::shuffle(a, b, [](int to) { return decltype(kZip){}(to) + kHalf; });
    }
    TILEWISE_UNROLL
    for (int i = 0; i < V::kLanes; ++i) rows[i] = zipped[i];
  }
}

template <class V>
TILEWISE_INLINE void transpose_square(typename V::Vec (&rows)[V::kLanes]) {
  exchange_digits<V, 1, V::kNearLanes>(rows);
  exchange_digits<V, V::kNearLanes, V::kLanes / V::kNearLanes>(rows);
}

template <class V>
void transpose(Matrix<typename V::Real> from, int rows, int columns, Matrix<typename V::Real> to) {
  for (int row = 0; row < rows; row += V::kLanes) {
    for (int column = 0; column < columns; column += V::kLanes) {
      typename V::Vec square[V::kLanes];
      TILEWISE_UNROLL
      for (int i = 0; i < V::kLanes; ++i) square[i] = V::load(from[row + i] + column);
      transpose_square<V>(square);
      TILEWISE_UNROLL
      for (int i = 0; i < V::kLanes; ++i) V::store(to[column + i] + row, square[i]);
    }
  }
}

}  // namespace tilewise::cpu

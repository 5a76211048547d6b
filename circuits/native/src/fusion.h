// A pass's matrix is the product of its factors. This multiplies them, and takes the pass's
// cotangent sums back to each factor. Nothing here touches a state.
//
// The sums are S[i][j] = sum of costate[i] * state[j], both taken after the pass. For a unitary
// U, the cotangent of U is then S conj(U), and the sums before the pass are U^T S conj(U).
#pragma once

#include <algorithm>
#include <complex>
#include <vector>

#include "plan.h"

namespace adjoint {

using Wide = std::complex<double>;

// std::complex's product calls a library routine to recover infinities, and is slow for it.
inline Wide times(Wide a, Wide b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

struct Matrix2 {
  Wide a, b, c, d;

  Matrix2 operator*(const Matrix2& m) const {
    return {times(a, m.a) + times(b, m.c), times(a, m.b) + times(b, m.d),
            times(c, m.a) + times(d, m.c), times(c, m.b) + times(d, m.d)};
  }
  void add(double sign, const Matrix2& m) {
    a += sign * m.a, b += sign * m.b, c += sign * m.c, d += sign * m.d;
  }
  Matrix2 transposed() const { return {a, c, b, d}; }
  Matrix2 conjugated() const { return {conj(a), conj(b), conj(c), conj(d)}; }
};

template <class T>
Matrix2 matrix_of(const Factor& factor, const std::complex<T>* entries) {
  const std::complex<T>* e = entries + factor.first_entry;
  if (factor.diagonal) return {Wide(e[0]), 0, 0, Wide(e[1])};
  return {Wide(e[0]), Wide(e[1]), Wide(e[2]), Wide(e[3])};
}

// Calls visit(row of the table, entry) wherever a diagonal factor acts.
template <class Visit>
void for_each_row(const Factor& factor, size_t rows, Visit visit) {
  for (size_t row = 0; row < rows; ++row) {
    if ((row & factor.control_mask) != factor.control_value) continue;
    int64_t entry = 0;
    for (int wire : factor.wires) entry = entry << 1 | (row >> wire & 1);
    visit(row, factor.first_entry + entry);
  }
}

// Gauss-Jordan elimination, with partial pivoting. The caller sees to it that `m` is far from
// singular.
template <class T>
void invert(const std::complex<T>* m, size_t side, std::complex<T>* out) {
  const size_t width = 2 * side;
  std::vector<Wide> rows(side * width);
  auto row = [&](size_t i) { return rows.data() + i * width; };
  for (size_t i = 0; i < side; ++i) std::copy_n(m + i * side, side, row(i)), row(i)[side + i] = 1;
  for (size_t k = 0; k < side; ++k) {
    size_t pivot = k;
    for (size_t i = k + 1; i < side; ++i) pivot = norm(row(i)[k]) > norm(row(pivot)[k]) ? i : pivot;
    if (pivot != k) std::swap_ranges(row(k), row(k) + width, row(pivot));
    const Wide scale = conj(row(k)[k]) / norm(row(k)[k]);
    for (size_t j = k; j < width; ++j) row(k)[j] = times(row(k)[j], scale);
    for (size_t i = 0; i < side; ++i) {
      const Wide factor = row(i)[k];
      if (i == k || factor == Wide(0)) continue;
      for (size_t j = k; j < width; ++j) row(i)[j] -= times(factor, row(k)[j]);
    }
  }
  for (size_t i = 0; i < side * side; ++i) out[i] = std::complex<T>(row(i / side)[side + i % side]);
}

// Writes each pass's matrix, or for the backward sweep its conjugate transpose.
template <class T>
void fuse(const Stage& stage, const std::complex<T>* entries, bool inverse,
          std::complex<T>* coefficients) {
  using Complex = std::complex<T>;
  for (const Pass& pass : stage.passes) {
    Complex* out = coefficients + pass.first_coefficient;
    auto write = [&](Matrix2 m) {
      if (inverse) m = m.transposed().conjugated();
      for (Wide entry : {m.a, m.b, m.c, m.d}) *out++ = Complex(entry);
    };
    if (pass.kind == Kind::kPair) {
      Matrix2 m{1, 0, 0, 1};
      for (const Factor& factor : pass.factors) m = matrix_of(factor, entries) * m;
      write(m);
    } else if (pass.kind == Kind::kRotations) {
      for (const Factor& factor : pass.factors) write(matrix_of(factor, entries));
    } else if (pass.kind == Kind::kDiagonal) {
      std::fill_n(out, pass.size, Complex(1));
      for (const Factor& factor : pass.factors) {
        for_each_row(factor, pass.size, [&](size_t row, int64_t entry) {
          Wide phase(entries[entry]);
          out[row] = Complex(times(Wide(out[row]), inverse ? conj(phase) : phase));
        });
      }
    } else if (pass.kind == Kind::kDense) {
      const Complex* m = entries + pass.factors[0].first_entry;
      size_t side = pass.members.size();
      for (size_t i = 0; i < side; ++i) {
        for (size_t j = 0; j < side; ++j) {
          out[i * side + j] = inverse ? conj(m[j * side + i]) : m[i * side + j];
        }
      }
      if (inverse && pass.has_inverse()) invert(m, side, out + pass.size);
    }
  }
}

template <class T>
void add_to_entries(const Factor& factor, const Matrix2& m, std::complex<T>* entries) {
  using Complex = std::complex<T>;
  Complex* out = entries + factor.first_entry;
  *out++ += Complex(m.a);
  if (!factor.diagonal) *out++ += Complex(m.b), *out++ += Complex(m.c);
  *out += Complex(m.d);
}

// Adds a 2x2 factor's cotangent, from the sums after it, and returns the sums before it.
template <class T>
Matrix2 pull_back(const Factor& factor, const Matrix2& sums, const std::complex<T>* entries,
                  std::complex<T>* bars) {
  Matrix2 u = matrix_of(factor, entries), bar = sums * u.conjugated();
  add_to_entries(factor, bar, bars);
  return u.transposed() * bar;
}

template <class T>
void add_entry_cotangents(const Stage& stage, const std::complex<T>* entries, const Wide* all_sums,
                          std::complex<T>* bars) {
  using Complex = std::complex<T>;
  for (const Pass& pass : stage.passes) {
    if (!pass.trained) continue;
    const Wide* sums = all_sums + pass.first_sum;
    if (pass.kind == Kind::kPair) {
      Matrix2 s{sums[0], sums[1], sums[2], sums[3]};
      for (auto factor = pass.factors.rbegin(); factor != pass.factors.rend(); ++factor) {
        s = pull_back(*factor, s, entries, bars);
      }
    } else if (pass.kind == Kind::kRotations) {
      for (const Factor& factor : pass.factors) {
        pull_back(factor, {sums[0], sums[1], sums[2], sums[3]}, entries, bars);
        sums += 4;
      }
    } else if (pass.kind == Kind::kDiagonal) {
      for (const Factor& factor : pass.factors) {
        for_each_row(factor, pass.size, [&](size_t row, int64_t entry) {
          bars[entry] += Complex(times(sums[row], conj(Wide(entries[entry]))));
        });
      }
    } else {
      // A dense pass sums against the state before it, which gives the cotangent directly.
      Complex* out = bars + pass.factors[0].first_entry;
      for (size_t i = 0; i < pass.size; ++i) out[i] += Complex(sums[i]);
    }
  }
}

}  // namespace adjoint

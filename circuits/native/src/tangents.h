// Derivatives of any order, as further states that go through the same tiles.
//
// A state is a polynomial in some infinitesimals, whose squares vanish, and has a component for
// each product of them. A factor U + U' is U (1 + U†U'). So a pass first adds multiples of some
// components to others, which are its updates, and then applies its usual matrix to them all.
// A channel may have no inverse, so its updates are by U' itself, and go between its products.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "bits.h"
#include "fusion.h"
#include "kernels.h"

namespace adjoint {

// Component `part` of a matrix takes component `rest` of a state to component `whole`.
struct Term {
  int whole, part, rest;
};

// The terms in which a matrix's component is not its value, by ascending `whole`.
using Terms = std::vector<Term>;

// Tangents of tangents. A component's bits say which infinitesimals it has.
inline Terms nested_terms(int components) {
  Terms terms;
  for (int whole = 1; whole < components; ++whole) {
    for (int part = whole; part; part = (part - 1) & whole) {
      terms.push_back({whole, part, whole ^ part});
    }
  }
  return terms;
}

// First-order tangents in several directions, which share one value.
inline Terms parallel_terms(int components) {
  Terms terms;
  for (int whole = 1; whole < components; ++whole) terms.push_back({whole, whole, 0});
  return terms;
}

enum class Way { kForward, kUndo, kPullBack };

template <class T>
class UpdateWriter {
  using Complex = std::complex<T>;

 public:
  // `entries` has a row for each component.
  UpdateWriter(const Terms& terms, const std::vector<const Complex*>& entries, Way way)
      : terms_(terms), entries_(entries), way_(way) {
    // An update reads a component that has yet to change, except to undo one.
    if (way != Way::kUndo) std::reverse(terms_.begin(), terms_.end());
  }

  Updates<T> of(const Stage& stage) {
    out_ = {};
    for (const Pass& pass : stage.passes) {
      out_.first_of_pass.push_back(out_.updates.size());
      for (size_t i = 0, count = pass.factors.size(); i < count; ++i) {
        size_t index = way_ == Way::kForward ? i : count - 1 - i;
        for (const Term& term : terms_) {
          if (moves(pass, pass.factors[index], term.part)) add_factor(pass, index, term);
        }
      }
    }
    out_.first_of_pass.push_back(out_.updates.size());
    return std::move(out_);
  }

 private:
  bool moves(const Pass& pass, const Factor& factor, int part) const {
    size_t size = pass.kind == Kind::kDense      ? pass.size
                  : pass.kind == Kind::kDiagonal ? bit(factor.wires.size())
                  : factor.diagonal              ? 2
                                                 : 4;
    const Complex* first = entries_[part] + factor.first_entry;
    return std::any_of(first, first + size, [](Complex z) { return z != Complex(0); });
  }

  Complex oriented(Wide z) const {
    return Complex(way_ == Way::kForward ? z : way_ == Way::kUndo ? -z : conj(z));
  }

  // Neighbours in a pass that join the same two components become one update.
  Update& update_for(const Term& term, size_t first) {
    bool joins = out_.updates.size() > out_.first_of_pass.back() &&
                 out_.updates.back().to == term.whole && out_.updates.back().from == term.rest;
    if (!joins) out_.updates.push_back({term.whole, term.rest, first, first});
    return out_.updates.back();
  }

  void add_factor(const Pass& pass, size_t index, const Term& term) {
    const Factor& factor = pass.factors[index];
    const Complex *value = entries_[0], *change = entries_[term.part];
    if (pass.kind == Kind::kDiagonal) {
      Update& update = update_for(term, out_.tables.size());
      out_.tables.resize(update.last = update.first + pass.size);
      for_each_row(factor, pass.size, [&](size_t row, int64_t entry) {
        out_.tables[update.first + row] += oriented(times(conj(value[entry]), change[entry]));
      });
      return;
    }
    Update& update = update_for(term, out_.links.size());
    if (pass.kind == Kind::kDense) {
      return add_dense(update, pass, value + factor.first_entry, change + factor.first_entry);
    }
    Matrix2 before{1, 0, 0, 1};
    for (size_t i = 0; i < index && pass.kind == Kind::kPair; ++i) {
      before = matrix_of(pass.factors[i], value) * before;
    }
    Matrix2 m = (matrix_of(factor, value) * before).transposed().conjugated() *
                matrix_of(factor, change) * before;
    if (pass.kind == Kind::kPair) return add_pair(update, m, 0, pass.partner);
    for (size_t j = 0; j < pass.members.size(); ++j) {
      if (!(j >> index & 1)) add_pair(update, m, pass.members[j], pass.members[j | bit(index)]);
    }
  }

  void add_pair(Update& update, const Matrix2& m, uint32_t first, uint32_t second) {
    const Wide values[] = {m.a, m.b, m.c, m.d};
    const uint32_t cells[] = {first, second};
    auto size = [](Wide z) { return std::abs(z.real()) + std::abs(z.imag()); };
    // Half of a rotation's entries are zero but for rounding.
    double noise = 0;
    for (Wide value : values) noise += std::numeric_limits<T>::epsilon() * size(value);
    for (int i = 0; i < 4; ++i) {
      if (size(values[i]) < noise) continue;
      Link<T> link = link_of(cells[i / 2], cells[i % 2], values[i]);
      auto same = std::find_if(out_.links.begin() + update.first, out_.links.end(), [&](auto& one) {
        return one.to == link.to && one.from == link.from;
      });
      if (same == out_.links.end()) out_.links.push_back(link);
      else same->weight += link.weight;
    }
    update.last = out_.links.size();
  }

  void add_dense(Update& update, const Pass& pass, const Complex* value, const Complex* change) {
    size_t side = pass.members.size();
    for (size_t i = 0; i < side; ++i) {
      std::vector<Wide> row(side);
      if (!pass.is_unitary()) std::copy_n(change + i * side, side, row.begin());
      for (size_t k = 0; k < side && pass.is_unitary(); ++k) {
        Wide left = conj(value[k * side + i]);
        for (size_t j = 0; j < side; ++j) row[j] += times(left, change[k * side + j]);
      }
      for (size_t j = 0; j < side; ++j) {
        if (row[j] == Wide(0)) continue;
        out_.links.push_back(link_of(pass.members[i], pass.members[j], row[j]));
      }
    }
    update.last = out_.links.size();
  }

  Link<T> link_of(uint32_t row, uint32_t column, Wide value) const {
    if (way_ == Way::kPullBack) std::swap(row, column);
    return {row, column, oriented(value)};
  }

  Terms terms_;
  const std::vector<const Complex*>& entries_;
  Way way_;
  Updates<T> out_;
};

// `add_entry_cotangents`, with every number a polynomial. There the conjugate stands for the
// inverse's transpose, but a trained matrix's tangent need not keep it unitary.
template <class T>
class TangentCotangents {
  using Complex = std::complex<T>;
  using Matrices = std::vector<Matrix2>;

 public:
  TangentCotangents(const Terms& terms, const std::vector<const Complex*>& entries,
                    const std::vector<Complex*>& bars)
      : terms_(terms), entries_(entries), bars_(bars), size_(entries.size()) {}

  // `sums` has the stage's sums for each component in turn.
  void add(const Stage& stage, const Wide* sums) const {
    for (const Pass& pass : stage.passes) {
      if (pass.trained) add(pass, sums + pass.first_sum, stage.sum_count);
    }
  }

 private:
  void add(const Pass& pass, const Wide* sums, size_t stride) const {
    auto matrices_at = [&](size_t start) {
      return each([&](size_t c) {
        const Wide* s = sums + c * stride + start;
        return Matrix2{s[0], s[1], s[2], s[3]};
      });
    };
    if (pass.kind == Kind::kPair) {
      Matrices s = matrices_at(0);
      for (size_t i = pass.factors.size(); i--;) s = pull_back(pass.factors[i], s);
    } else if (pass.kind == Kind::kRotations) {
      for (size_t i = 0; i < pass.factors.size(); ++i) {
        pull_back(pass.factors[i], matrices_at(4 * i));
      }
    } else if (pass.kind == Kind::kDiagonal) {
      for (const Factor& factor : pass.factors) add_diagonal(pass, factor, sums, stride);
    } else {
      for (size_t c = 0; c < size_; ++c) {
        Complex* out = bars_[c] + pass.factors[0].first_entry;
        for (size_t i = 0; i < pass.size; ++i) out[i] += Complex(sums[c * stride + i]);
      }
    }
  }

  void add_diagonal(const Pass& pass, const Factor& factor, const Wide* sums, size_t stride) const {
    std::vector<Wide> totals(size_ << factor.wires.size());
    for_each_row(factor, pass.size, [&](size_t row, int64_t entry) {
      Wide* own = &totals[(entry - factor.first_entry) * size_];
      for (size_t c = 0; c < size_; ++c) own[c] += sums[c * stride + row];
    });
    for (size_t i = 0; i < bit(factor.wires.size()); ++i) {
      int64_t entry = factor.first_entry + i;
      Wide *own = &totals[i * size_], inverse = conj(entries_[0][entry]);
      for (size_t c = 0; c < size_; ++c) own[c] = times(own[c], inverse);
      for (const Term& term : terms_) {
        own[term.whole] -= times(times(own[term.rest], entries_[term.part][entry]), inverse);
      }
      for (size_t c = 0; c < size_; ++c) bars_[c][entry] += Complex(own[c]);
    }
  }

  // The cotangent B solves B Uᵀ = S, and the sums before the factor are Uᵀ B.
  Matrices pull_back(const Factor& factor, const Matrices& sums) const {
    Matrices u = each([&](size_t c) { return matrix_of(factor, entries_[c]).transposed(); });
    Matrix2 inverse = u[0].transposed().conjugated();
    Matrices bar = each([&](size_t c) { return sums[c] * inverse; });
    for (const Term& t : terms_) bar[t.whole].add(-1, bar[t.rest] * u[t.part] * inverse);
    for (size_t c = 0; c < size_; ++c) add_to_entries(factor, bar[c], bars_[c]);
    Matrices before = each([&](size_t c) { return u[0] * bar[c]; });
    for (const Term& t : terms_) before[t.whole].add(1, u[t.part] * bar[t.rest]);
    return before;
  }

  template <class Make>
  Matrices each(Make make) const {
    Matrices result(size_);
    for (size_t c = 0; c < size_; ++c) result[c] = make(c);
    return result;
  }

  const Terms& terms_;
  const std::vector<const Complex*>& entries_;
  const std::vector<Complex*>& bars_;
  size_t size_;
};

}  // namespace adjoint

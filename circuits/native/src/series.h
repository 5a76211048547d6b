// exp(-i A) on a state, for a Pauli sum A, as a Chebyshev series: see _kernel/series.py.
#pragma once

#include <cmath>
#include <numeric>

#include "pauli_sum.h"

namespace adjoint {

// The words that move amplitudes, and the diagonal ones, which are tabulated once for each slice.
struct SplitWords {
  struct Part {
    PauliGroups groups;
    std::vector<size_t> places;  // among all the words, in the groups' order
    std::vector<int> signs;      // likewise
  };
  Part moving, diagonal;

  SplitWords(const std::vector<int64_t>& masks, uint64_t size) {
    for (Part* part : {&moving, &diagonal}) {
      std::vector<int64_t> own;
      std::vector<size_t> places;
      for (size_t i = 0; i < masks.size() / 2; ++i) {
        if ((masks[2 * i] != 0) != (part == &moving)) continue;
        own.insert(own.end(), {masks[2 * i], masks[2 * i + 1]});
        places.push_back(i);
      }
      part->groups = group_words(own, size, {false, false});
      for (size_t at : part->groups.given_at) {
        part->places.push_back(places[at]);
        part->signs.push_back(part->groups.signs[at]);
      }
    }
  }
};

template <class T>
class Series {
 public:
  static constexpr int kScheduleWidth = 4, kForwardScratch = 3, kBackwardScratch = 6;
  // Amplitudes between the scratch vectors, so that they use different cache sets.
  static constexpr int kGap = 40;

  Series(const SplitWords& words, const Kernels<T>& kernels, const Threads& threads, uint64_t reals,
         T* scratch)
      : words_(words),
        kernels_(kernels.pauli_for(reals)),
        threads_(threads),
        reals_(reals),
        chunk_(std::min<uint64_t>(reals, kChunkBytes / sizeof(T))),
        parts_(std::clamp<uint64_t>(reals * sizeof(T) / kPartBytes, 1, kMaxParts)),
        scratch_(scratch) {}

  void forward(const T* weights, const T* schedule, T* state) {
    prepare(weights, schedule);
    for (int64_t k = 0; k < substeps_; ++k) ascend(state, 1, false, threads_);
  }

  // Takes the state and its cotangent back. `bars`, unless null, gets the weights' cotangent.
  void backward(const T* weights, const T* schedule, T* state, T* costate, T* bars) {
    prepare(weights, schedule);
    conjugate(costate);
    const size_t moving = words_.moving.places.size(), diagonal = words_.diagonal.places.size();
    sums_.assign(parts_ * (moving + diagonal), 0);
    if (bars) std::fill_n(vector(5), reals_, T(0));
    for (int64_t k = 0; k < substeps_; ++k) {
      // Two threads that share a small vector spend their time passing it between their caches.
      const bool apart = parts_ <= 2 && reals_ * sizeof(T) >= kPartBytes;
      const Threads alone;
      (apart ? threads_ : alone).for_each(2, [&](int64_t which) {
        ascend(which ? costate : state, which ? 3 : 1, true, apart ? alone : threads_);
      });
      if (bars) descend(state);
    }
    conjugate(costate);
    if (!bars) return;
    std::fill_n(vector(1), reals_, T(1));
    each_chunk(threads_, [&](uint64_t part, uint64_t begin, uint64_t end) {
      double* sums = sums_of(part) + moving;
      kernels_.overlap(words_.diagonal.groups, vector(5), vector(1), sums, begin, end);
    });
    size_t word = 0;
    for (const auto* part : {&words_.moving, &words_.diagonal}) {
      for (size_t i = 0; i < part->places.size(); ++i, ++word) {
        double total = 0;
        for (uint64_t p = 0; p < parts_; ++p) total += sums_of(p)[word];
        bars[part->places[i]] = part->signs[i] * total * 2 / radius_;
      }
    }
  }

 private:
  // Each thread keeps at least this much of each vector in its own cache from step to step.
  static constexpr size_t kPartBytes = 128 << 10;
  static constexpr int kMostDegree = 1024;

  T* vector(int place) const { return scratch_ + place * (reals_ + 2 * kGap); }
  double* sums_of(uint64_t part) { return sums_.data() + part * (sums_.size() / parts_); }

  void conjugate(T* v) const {
    for (uint64_t at = 1; at < reals_; at += 2) v[at] = -v[at];
  }

  template <class Body>
  void each_chunk(const Threads& threads, const Body& body) const {
    auto run = [&](int64_t part) {
      const uint64_t share = reals_ / parts_;
      for (uint64_t at = part * share; at < (part + 1) * share; at += chunk_) {
        body(part, at, at + chunk_);
      }
    };
    if (parts_ == 1) run(0);
    else threads.for_each(parts_, run);
  }

  // Scales the words to twice the series' argument, and finds its coefficients.
  void prepare(const T* weights, const T* schedule) {
    const double shift = schedule[1], substeps = schedule[2], degree = schedule[3];
    require(substeps >= 0 && substeps <= INT32_MAX && degree >= 1 && degree <= kMostDegree,
            "a series' schedule is out of range");
    radius_ = schedule[0], substeps_ = substeps, degree_ = degree;
    auto scale = [&](const SplitWords::Part& part, std::vector<T>& scaled) {
      scaled.resize(part.places.size());
      for (size_t i = 0; i < scaled.size(); ++i) {
        scaled[i] = part.signs[i] * weights[part.places[i]] * (2 / radius_);
      }
    };
    scale(words_.diagonal, weights_);
    // The shift is the identity's weight, and goes into the coefficients as a phase.
    for (size_t i = 0; i < weights_.size(); ++i) weights_[i] *= words_.diagonal.groups.z[i] != 0;
    std::fill_n(vector(1), reals_, T(1));
    each_chunk(threads_, [&](uint64_t, uint64_t begin, uint64_t end) {
      kernels_.apply(words_.diagonal.groups, weights_.data(), vector(1), vector(0), begin, end);
    });
    scale(words_.moving, weights_);
    if (substeps_) find_coefficients(radius_ / substeps_, shift / substeps_);
  }

  // Bessel's functions by Miller's downward recurrence, normalised by J0 + 2 J2 + 2 J4 ... = 1.
  void find_coefficients(double z, double shift) {
    const int top = degree_ + 12 + degree_ / 4;
    bessel_.assign(top + 2, 0);
    bessel_[top] = 1e-200;
    for (int n = top; n > 0; --n) bessel_[n - 1] = 2 * n / z * bessel_[n] - bessel_[n + 1];
    double total = bessel_[0];
    for (int n = 2; n <= top; n += 2) total += 2 * bessel_[n];
    std::complex<double> phase(std::cos(shift), -std::sin(shift));
    coefficients_.resize(degree_ + 1);
    for (int n = 0; n <= degree_; ++n) {
      coefficients_[n] = phase * (bessel_[n] / total * (n ? 2 : 1));
      phase = {phase.imag(), -phase.real()};
    }
  }

  Recurrence<T> step(const T* current, T* next, std::complex<T> factor = 0) const {
    return {weights_.data(), vector(0), current, next, factor};
  }

  // Sums the series on a vector. Its last two polynomials stay in the scratch from `place` on.
  void ascend(T* sum, int place, bool inverse, const Threads& threads) const {
    T *const even = vector(place), *const odd = vector(place + 1);
    auto coefficient = [&](int n) {
      return inverse ? std::conj(coefficients_[n]) : coefficients_[n];
    };
    each_chunk(threads, [&](uint64_t, uint64_t begin, uint64_t end) {
      const T re = coefficient(0).real(), im = coefficient(0).imag();
      for (uint64_t at = begin; at < end; at += 2) {
        const T a = even[at] = sum[at], b = even[at + 1] = sum[at + 1];
        sum[at] = re * a - im * b, sum[at + 1] = re * b + im * a;
        odd[at] = odd[at + 1] = 0;
      }
    });
    for (int n = 1; n <= degree_; ++n) {
      const T share = n == 1 ? 0.5 : 1;  // the first polynomial is X, not 2X
      Recurrence<T> up = step(n % 2 ? even : odd, n % 2 ? odd : even, coefficient(n) * share);
      up.sum = sum;
      each_chunk(threads, [&](uint64_t, uint64_t begin, uint64_t end) {
        kernels_.recur(words_.moving.groups, up, begin, end);
        if (n == 1) halve(odd, begin, end);
      });
    }
  }

  static void halve(T* v, uint64_t begin, uint64_t end) {
    for (uint64_t at = begin; at < end; ++at) v[at] *= T(0.5);
  }

  // Runs the costate's polynomials back down beside Clenshaw's sums of the state, and adds each
  // word's overlap between them.
  void descend(const T* state) {
    auto polynomial = [&](int n) { return vector(3 + n % 2); };
    auto clenshaw = [&](int n) { return vector(1 + n % 2); };
    for (int n : {0, 1}) std::fill_n(clenshaw(n), reals_, T(0));
    for (int n = degree_; n >= 0; --n) {
      if (n == 0) halve(polynomial(0), 0, reals_);
      each_chunk(threads_, [&](uint64_t part, uint64_t begin, uint64_t end) {
        Recurrence<T> sums = step(clenshaw(n + 1), clenshaw(n), coefficients_[n]);
        sums.source = state;
        sums.left = polynomial(n), sums.overlaps = sums_of(part), sums.products = vector(5);
        kernels_.recur(words_.moving.groups, sums, begin, end);
        if (n == 0 || n == degree_) return;
        kernels_.recur(words_.moving.groups, step(polynomial(n), polynomial(n - 1)), begin, end);
      });
    }
  }

  const SplitWords& words_;
  const PauliKernels<T>& kernels_;
  const Threads& threads_;
  const uint64_t reals_, chunk_, parts_;
  T* const scratch_;
  double radius_ = 1;
  int64_t substeps_ = 0;
  int degree_ = 1;
  std::vector<T> weights_;
  std::vector<double> bessel_, sums_;
  std::vector<std::complex<T>> coefficients_;
};

}  // namespace adjoint

// The usual channels on one wire. Their 4x4 matrix is real, and is zero off its two diagonals, so
// it is two 2x2 matrices: one mixes the populations, and the other the coherences.

template <class T, int W>
ADJOINT_INLINE PairMatrix<T, W, Form::kReal> half_of(const Pass& pass, const std::complex<T>* m,
                                                     int first) {
  const int last = 3 - first;
  const std::complex<T> half[] = {m[5 * first], m[4 * first + last], m[4 * last + first],
                                  m[5 * last]};
  return {half, pass.active_lanes};
}

template <class T, int W>
ADJOINT_LOOP void apply_crossed(const Pass& pass, const std::complex<T>* m, uint32_t shift,
                                Cell<T, W>* tile) {
  const auto outer = half_of<T, W>(pass, m, 0), inner = half_of<T, W>(pass, m, 1);
  const uint32_t one = pass.members[1], two = pass.members[2], three = pass.members[3];
  ADJOINT_WALK(at, pass.cells, shift) {
    outer.apply(tile[at], tile[at ^ three], tile[at], tile[at ^ three]);
    inner.apply(tile[at ^ one], tile[at ^ two], tile[at ^ one], tile[at ^ two]);
  }
}

// The sums and the pull-back, and for the first costate the undo before them: one loop for each
// half. `m` holds the matrix's transpose, and then its inverse.
template <class T, int W, bool kUndoes>
ADJOINT_LOOP void reverse_crossed(const Pass& pass, const std::complex<T>* m, uint32_t shift,
                                  Cell<T, W>* __restrict state, Cell<T, W>* __restrict costate,
                                  std::complex<double>* sums) {
  using C = Cell<T, W>;
  const auto active = C::Lanes::indicator(pass.active_lanes);
  const uint32_t partner = pass.members[3];
  for (int first = 0; first < 2; ++first) {
    const auto transpose = half_of<T, W>(pass, m, first);
    const auto inverse = half_of<T, W>(pass, m + pass.size, first);
    typename C::Vector px{}, py{}, qx{}, qy{};
    ADJOINT_WALK(at, pass.cells, shift ^ pass.members[first]) {
      C x = state[at], y = state[at ^ partner];
      if constexpr (kUndoes) {
        inverse.apply(x, y, x, y);
        state[at] = x, state[at ^ partner] = y;
      }
      const C p = costate[at], q = costate[at ^ partner];
      px += p.re * x.re + p.im * x.im, py += p.re * y.re + p.im * y.im;
      qx += q.re * x.re + q.im * x.im, qy += q.re * y.re + q.im * y.im;
      transpose.apply(p, q, costate[at], costate[at ^ partner]);
    }
    const int last = 3 - first;
    sums[5 * first] += C::Lanes::sum(px * active);
    sums[4 * first + last] += C::Lanes::sum(py * active);
    sums[4 * last + first] += C::Lanes::sum(qx * active);
    sums[5 * last] += C::Lanes::sum(qy * active);
  }
}

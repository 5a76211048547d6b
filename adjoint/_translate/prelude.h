// What StableHLO's operations need beyond C++'s own, with XLA's results where C++ leaves them open.
// NVRTC has no standard headers, and <math.h> would take longer to compile than a short kernel.
#ifdef __CUDACC_RTC__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#else
#define INFINITY __builtin_inf()
#define NAN __builtin_nan("")
#define memcpy __builtin_memcpy
#define isfinite __builtin_isfinite
#define FOR_FLOATS(name)                                                       \
  template <class... More> static inline float name(float x, More... more) {   \
    return __builtin_##name##f(x, more...);                                    \
  }                                                                            \
  template <class... More> static inline double name(double x, More... more) { \
    return __builtin_##name(x, more...);                                       \
  }
FOR_FLOATS(atan2) FOR_FLOATS(cbrt) FOR_FLOATS(ceil) FOR_FLOATS(cos) FOR_FLOATS(cosh) FOR_FLOATS(exp)
FOR_FLOATS(exp2) FOR_FLOATS(expm1) FOR_FLOATS(fabs) FOR_FLOATS(floor) FOR_FLOATS(fma)
FOR_FLOATS(fmod) FOR_FLOATS(hypot) FOR_FLOATS(log) FOR_FLOATS(log1p) FOR_FLOATS(log2) FOR_FLOATS(pow)
FOR_FLOATS(rint) FOR_FLOATS(round) FOR_FLOATS(sin) FOR_FLOATS(sinh) FOR_FLOATS(sqrt) FOR_FLOATS(tan)
FOR_FLOATS(tanh)
#endif
#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
// Whatever should be written out has been. NVRTC would take minutes to write out the rest.
#define ROLLED _Pragma("unroll 1")
#else
#define ROLLED
#define DEVICE static inline
#endif

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

template <int kBytes> struct Integers;
template <> struct Integers<1> { typedef i8 Signed; typedef u8 Unsigned; typedef u32 Wide; };
template <> struct Integers<2> { typedef i16 Signed; typedef u16 Unsigned; typedef u32 Wide; };
template <> struct Integers<4> { typedef i32 Signed; typedef u32 Unsigned; typedef u32 Wide; };
template <> struct Integers<8> { typedef i64 Signed; typedef u64 Unsigned; typedef u64 Wide; };

template <class T> DEVICE void trade(T*& a, T*& b) {
  T* kept = a;
  a = b;
  b = kept;
}

template <class To, class From> DEVICE To bit_cast(From x) {
  To result;
  memcpy(&result, &x, sizeof x);
  return result;
}

// Either NaN is passed on.
template <class T> DEVICE T maximum(T a, T b) {
  T larger = a > b ? a : b;
  return a != a ? a : larger;
}
template <class T> DEVICE T minimum(T a, T b) {
  T smaller = a < b ? a : b;
  return a != a ? a : smaller;
}

template <class T> DEVICE int clamped(T start, int most) {
  return start <= 0 ? 0 : u64(start) > u64(most) ? most : int(start);
}

template <class T, class Real> DEVICE T saturated(Real x, T least, T most) {
  return x != x ? T(0) : x <= Real(least) ? least : x >= Real(most) ? most : T(x);
}

// A float's place in the total order.
template <class Real> DEVICE typename Integers<sizeof(Real)>::Signed rank(Real x) {
  auto place = bit_cast<typename Integers<sizeof(Real)>::Signed>(x);
  return place < 0 ? place ^ (~0ull >> (65 - 8 * sizeof x)) : place;
}

// An integer's bits, in a type whose arithmetic wraps around.
template <class T> DEVICE typename Integers<sizeof(T)>::Wide bits(T x) {
  return typename Integers<sizeof(T)>::Unsigned(x);
}

template <class T> DEVICE bool is_minus_one(T x) { return x == T(-1) && x <= 0; }
template <class T> DEVICE T quotient(T a, T b) {
  return b == 0 ? T(-1) : is_minus_one(b) ? T(0 - bits(a)) : T(a / b);
}
template <class T> DEVICE T remainder_of(T a, T b) {
  return b == 0 ? a : is_minus_one(b) ? T(0) : T(a % b);
}

template <class T> DEVICE T shift_left(T x, T n) {
  return bits(n) < 8 * sizeof x ? bits(x) << n : 0;
}
template <class T> DEVICE T shift_right_logical(T x, T n) {
  return bits(n) < 8 * sizeof x ? bits(x) >> n : 0;
}
template <class T> DEVICE T shift_right_arithmetic(T x, T n) {
  return typename Integers<sizeof(T)>::Signed(x) >> (bits(n) < 8 * sizeof x ? n : 8 * sizeof x - 1);
}

#ifdef __CUDA_ARCH__
template <class T> DEVICE T leading_zeros(T x) { return __clzll(bits(x)) - (64 - 8 * sizeof x); }
template <class T> DEVICE T ones(T x) { return __popcll(bits(x)); }
#else
template <class T> DEVICE T leading_zeros(T x) {
  return x ? __builtin_clzll(bits(x)) - (64 - 8 * sizeof x) : 8 * sizeof x;
}
template <class T> DEVICE T ones(T x) { return __builtin_popcountll(bits(x)); }
#endif

template <class Real> struct Complex {
  Real re, im;
};
typedef Complex<f32> c64;
typedef Complex<f64> c128;

#define COMPLEX template <class Real> DEVICE Complex<Real>
COMPLEX complex_of(Real re, Real im) { return {re, im}; }
COMPLEX conjugate(Complex<Real> z) { return {z.re, -z.im}; }
COMPLEX operator-(Complex<Real> z) { return {-z.re, -z.im}; }
COMPLEX operator+(Complex<Real> a, Complex<Real> b) { return {a.re + b.re, a.im + b.im}; }
COMPLEX operator-(Complex<Real> a, Complex<Real> b) { return {a.re - b.re, a.im - b.im}; }
COMPLEX operator*(Complex<Real> a, Complex<Real> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
// R. L. Smith's scaling, under which no square overflows.
COMPLEX operator/(Complex<Real> a, Complex<Real> b) {
  if (b.re == 0 && b.im == 0) return {a.re / b.re, a.im / b.re};
  if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
  Real ratio = b.im / b.re, scale = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
}
COMPLEX exp(Complex<Real> z) {
  Real size = exp(z.re);
  return {size * cos(z.im), z.im == 0 ? z.im : size * sin(z.im)};
}
COMPLEX log(Complex<Real> z) { return {log(hypot(z.re, z.im)), atan2(z.im, z.re)}; }
COMPLEX sin(Complex<Real> z) { return {sin(z.re) * cosh(z.im), cos(z.re) * sinh(z.im)}; }
COMPLEX cos(Complex<Real> z) { return {cos(z.re) * cosh(z.im), -sin(z.re) * sinh(z.im)}; }
COMPLEX sqrt(Complex<Real> z) {
  Real large = sqrt(fabs(z.re) / 2 + hypot(z.re, z.im) / 2);
  Real small = large == 0 ? large : fabs(z.im) / (2 * large);
  if (z.re < 0) return {small, z.im < 0 ? -large : large};
  return {large, z.im < 0 ? -small : small};
}
template <class Real> DEVICE bool operator==(Complex<Real> a, Complex<Real> b) {
  return a.re == b.re && a.im == b.im;
}
template <class Real> DEVICE bool operator!=(Complex<Real> a, Complex<Real> b) { return !(a == b); }

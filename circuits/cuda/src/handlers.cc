// The XLA FFI handlers. They check every buffer, and queue the kernels on XLA's stream.
//
// The plan is the first operand. The attribute `launches` holds the little that the host must know
// of it, so that nothing is read back from the device. Scratch space is among the results.
//
// XLA may record a call in a CUDA graph and replay it. So what a handler queues depends only on
// `launches` and the buffers' shapes and addresses, and it never allocates or waits. It also queues
// at least one kernel, since XLA refuses an empty graph.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "jobs.h"
#include "xla/ffi/api/ffi.h"

#define ADJOINT_EXPORT extern "C" __attribute__((visibility("default")))

namespace adjoint {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<Buffer>;
using Integers = ffi::Span<const int64_t>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <class Element>
constexpr ffi::DataType kDataType = std::is_same_v<Element, float>    ? ffi::F32
                                    : std::is_same_v<Element, double> ? ffi::F64
                                    : sizeof(Element) == 8            ? ffi::C64
                                                                      : ffi::C128;

int64_t axis_length(const Buffer& buffer, size_t axis) {
  require(axis < buffer.dimensions().size(), "a buffer has too few axes");
  return buffer.dimensions()[axis];
}

// A read-only buffer may have a single row, to serve all.
template <class Element>
Rows<Element> rows_of(const Buffer& buffer, int64_t rows, int64_t width) {
  require(buffer.element_type() == kDataType<std::remove_const_t<Element>>,
          "a buffer has the wrong dtype");
  if (std::is_const_v<Element> && axis_length(buffer, 0) == 1) rows = 1;
  require(int64_t(buffer.element_count()) == rows * width, "a buffer has the wrong shape");
  return {static_cast<Element*>(buffer.untyped_data()), rows == 1 ? 0 : width};
}

// One call of a handler: its stream, its plan, and a cursor in `launches`.
template <class T>
class Call {
 public:
  using Real = T;

  Call(Stream stream, Integers launches, const Buffer& plan)
      : stream(stream), plan(static_cast<const uint32_t*>(plan.untyped_data())), numbers_(launches),
        plan_size_(plan.element_count()) {
    require(plan.element_type() == ffi::U32 && reinterpret_cast<uintptr_t>(this->plan) % 16 == 0,
            "the plan is not an aligned array of uint32");
    require(next() == plan_size_, "the plan is not the one described");
    qubits = next(kMaxTileBits + 31);
  }

  int64_t next(int64_t most = INT32_MAX) {
    require(read_ < numbers_.size(), "the launches end early");
    int64_t number = numbers_[read_++];
    require(0 <= number && number <= most, "a number of the launches is out of range");
    return number;
  }

  bool more() const { return read_ < numbers_.size(); }
  int64_t amplitudes() const { return int64_t(1) << qubits; }

  Share next_share() {
    Share share{plan};
    share.tile = next(plan_size_ - int64_t(sizeof(Tile) / sizeof(*plan)));
    share.thread_bits = next(kMaxThreadBits), share.part_bits = next(std::min(qubits, 30));
    share.sum_room = next(), share.partial_room = next();
    require(share.thread_bits >= kWarpBits, "a block is less than a warp");
    return share;
  }

  template <class Job>
  void run(const Job& job, int64_t blocks, int threads, size_t shared_bytes = 0) const {
    require(blocks <= INT32_MAX, "the batch has too many tiles for one launch");
    if (blocks) launch(stream, {blocks, threads, shared_bytes}, job);
  }

  template <class Job>
  void run_on_tiles(const Job& job, int64_t rows, size_t tiles) const {
    const Share& share = job.share;
    int threads = 1 << share.thread_bits;
    size_t bytes = tiles * sizeof(Complex<T>) * kHeld<T> * threads;
    run(job, rows << share.part_bits, threads, bytes + sizeof(T) * share.sum_room * threads / kWarp);
  }

  template <class Job>
  void run_on_passes(const Job& job) const {
    run(job, (job.rows * job.pass_count + 2 * kWarp - 1) / (2 * kWarp), 2 * kWarp);
  }

  Rows<T> partials_in(const Buffer& scratch, int64_t rows, const Share& share) const {
    int64_t width = share.partial_room;
    require(scratch.element_type() == kDataType<T> &&
                int64_t(scratch.element_count()) >= (rows << share.part_bits) * width,
            "the scratch buffer is too small");
    return {static_cast<T*>(scratch.untyped_data()), width};
  }

  void gather(const Gather<T>& job, int64_t rows) const {
    int threads = kWarp << std::clamp(job.share.part_bits - 2, 0, kMaxThreadBits - kWarpBits);
    int64_t columns = (job.share.partial_room + kWarp - 1) / kWarp;
    run(job, rows * columns, threads, threads * sizeof(double));
  }

  void zero(void* data, size_t bytes) const {
    if (bytes) clear(stream, data, bytes);
  }

  // XLA is asked to alias these, and then there is nothing to copy.
  void move_into(const Buffer& from, const Buffer& to) const {
    require(from.element_type() == to.element_type() && from.dimensions() == to.dimensions(),
            "an input and its output differ in shape or dtype");
    if (from.untyped_data() != to.untyped_data() && to.size_bytes()) {
      copy(stream, to.untyped_data(), from.untyped_data(), to.size_bytes());
    }
  }

  Stream stream;
  const uint32_t* plan;
  int qubits;

 private:
  Integers numbers_;
  int64_t plan_size_;
  size_t read_ = 0;
};

// Calls body(call) in the precision of `state`. No exception may reach XLA.
template <class Body>
ffi::Error dispatch(Stream stream, Integers launches, const Buffer& plan, const Buffer& state,
                    Body body) {
  try {
    if (state.element_type() == ffi::C64) body(Call<float>(stream, launches, plan));
    else body(Call<double>(stream, launches, plan));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("adjoint CUDA kernel: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("adjoint CUDA kernel: ") + error.what());
  }
}

template <class T>
Fuse<T> fuse(Call<T>& call, const Buffer& entries, const Buffer& coefficients, int64_t samples,
             bool inverse) {
  Fuse<T> job{call.plan};
  job.passes = call.next(), job.pass_count = call.next(), job.inverse = inverse;
  require(job.pass_count, "the plan has no pass");
  job.entries = rows_of<const Complex<T>>(entries, samples, axis_length(entries, 1));
  job.rows = axis_length(entries, 0);
  job.coefficients = rows_of<Complex<T>>(coefficients, job.rows, 4 * job.pass_count);
  call.run_on_passes(job);
  return job;
}

// With no input state, the plan starts from |0...0>.
ffi::Error forward(Stream stream, Integers launches, Buffer plan, Buffer entries,
                   ffi::RemainingArgs inputs, Output states, Output coefficients) {
  return dispatch(stream, launches, plan, *states, [&](auto call) {
    using T = typename decltype(call)::Real;
    int64_t samples = axis_length(*states, 0);
    Fuse<T> fused = fuse(call, entries, *coefficients, samples, false);
    Sweep<T, false> job{{}, fused.entries, fused.coefficients};
    job.states = rows_of<Complex<T>>(*states, samples, call.amplitudes());
    job.from_zero = inputs.empty();
    if (!job.from_zero) {
      auto start = inputs.get<Buffer>(0);
      require(inputs.size() == 1 && start.has_value(), "the input state is not one buffer");
      call.move_into(*start, *states);
    }
    bool leaves_wires_asleep = call.next(job.from_zero);
    if (leaves_wires_asleep) call.zero(job.states.data, states->size_bytes());
    for (; call.more(); job.from_zero = false) {
      job.share = call.next_share();
      call.run_on_tiles(job, samples, 1);
    }
  });
}

ffi::Error backward(Stream stream, Integers launches, Buffer plan, Buffer entries, Buffer states_in,
                    Buffer costates_in, Output states, Output costates, Output bars_out,
                    Output coefficients, Output totals_out, Output scratch) {
  return dispatch(stream, launches, plan, *states, [&](auto call) {
    using T = typename decltype(call)::Real;
    int64_t samples = axis_length(*states, 0), count = axis_length(*bars_out, 1);
    int64_t rows = samples * count, entry_count = axis_length(entries, 1);
    Fuse<T> fused = fuse(call, entries, *coefficients, samples, true);
    Sweep<T, true> job{{}, fused.entries, fused.coefficients};
    job.states = rows_of<Complex<T>>(*states, samples, call.amplitudes());
    job.costates = rows_of<Complex<T>>(*costates, rows, call.amplitudes());
    job.costate_count = count;
    auto totals = rows_of<T>(*totals_out, rows, axis_length(*totals_out, 1));
    auto bars = rows_of<Complex<T>>(*bars_out, rows, entry_count);
    call.move_into(states_in, *states);
    call.move_into(costates_in, *costates);
    call.zero(bars.data, bars_out->size_bytes());
    while (rows && call.more()) {
      const Share& share = job.share = call.next_share();
      job.partials = call.partials_in(*scratch, rows, share);
      // Every costate needs the state as it is now, so only the last launch writes that back.
      job.first_costate = 1, job.launched_costates = count - 1, job.writes_state = false;
      call.run_on_tiles(job, rows - samples, 2);
      job.first_costate = 0, job.launched_costates = 1, job.writes_state = true;
      call.run_on_tiles(job, samples, 2);
      Rows<T> real_bars{reinterpret_cast<T*>(bars.data), 2 * bars.stride};
      call.gather({share, job.partials, totals, real_bars}, rows);
    }
    call.run_on_passes(PullBack<T>{call.plan, fused.passes, fused.pass_count, rows, count,
                                   fused.entries, totals, bars});
  });
}

ffi::Error pauli_apply(Stream stream, Integers launches, Buffer plan, Buffer weights, Buffer states,
                       Output images, Output dots_out, Output scratch) {
  return dispatch(stream, launches, plan, states, [&](auto call) {
    using T = typename decltype(call)::Real;
    int64_t samples = axis_length(*images, 0);
    PauliApply<T> job{};
    job.weights = rows_of<const T>(weights, samples, axis_length(weights, 1));
    job.states = rows_of<const Complex<T>>(states, samples, call.amplitudes());
    job.images = rows_of<Complex<T>>(*images, samples, call.amplitudes());
    job.conjugate = call.next(1);
    auto dots = rows_of<T>(*dots_out, samples, 1);
    for (job.first = true; call.more(); job.first = false) {
      const Share& share = job.share = call.next_share();
      job.partials = call.partials_in(*scratch, samples, share);
      call.run_on_tiles(job, samples, 1);
      call.gather({share, job.partials, dots}, samples);
    }
  });
}

ffi::Error pauli_overlap(Stream stream, Integers launches, Buffer plan, Buffer left, Buffer right,
                         Output overlaps_out, Output scratch) {
  return dispatch(stream, launches, plan, right, [&](auto call) {
    using T = typename decltype(call)::Real;
    int64_t samples = axis_length(*overlaps_out, 0), words = axis_length(*overlaps_out, 1);
    PauliOverlap<T> job{};
    job.left = rows_of<const Complex<T>>(left, samples, call.amplitudes());
    job.right = rows_of<const Complex<T>>(right, samples, call.amplitudes());
    job.conjugate = call.next(1);
    auto overlaps = rows_of<T>(*overlaps_out, samples, words);
    while (call.more()) {
      const Share& share = job.share = call.next_share();
      job.partials = call.partials_in(*scratch, samples, share);
      call.run_on_tiles(job, samples, 1);
      call.gather({share, job.partials, overlaps}, samples);
    }
  });
}

// A CPU has no stream.
#ifdef ADJOINT_EMULATE
template <auto kHandler>
constexpr auto kOnStream = [](auto... arguments) { return kHandler(nullptr, arguments...); };
auto with_stream() { return ffi::Ffi::Bind(); }
#else
template <auto kHandler>
constexpr auto kOnStream = kHandler;
auto with_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>(); }
#endif

auto binding() { return with_stream().Attr<Integers>("launches").Arg<Buffer>().Arg<Buffer>(); }

template <int kCount, class Binding>
auto returning(Binding&& bound) {
  if constexpr (kCount == 1) return std::move(bound).template Ret<Buffer>();
  else return returning<kCount - 1>(std::move(bound).template Ret<Buffer>());
}

constexpr ffi::Traits kInGraphs = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kForward, kOnStream<forward>, returning<2>(binding().RemainingArgs()),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kBackward, kOnStream<backward>,
                       returning<6>(binding().Arg<Buffer>().Arg<Buffer>()), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kApply, kOnStream<pauli_apply>, returning<3>(binding().Arg<Buffer>()),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kOverlap, kOnStream<pauli_overlap>, returning<2>(binding().Arg<Buffer>()),
                       {kInGraphs});

}  // namespace

ADJOINT_EXPORT XLA_FFI_Error* adjoint_cuda_forward(XLA_FFI_CallFrame* c) { return kForward(c); }
ADJOINT_EXPORT XLA_FFI_Error* adjoint_cuda_backward(XLA_FFI_CallFrame* c) { return kBackward(c); }
ADJOINT_EXPORT XLA_FFI_Error* adjoint_cuda_apply(XLA_FFI_CallFrame* c) { return kApply(c); }
ADJOINT_EXPORT XLA_FFI_Error* adjoint_cuda_overlap(XLA_FFI_CallFrame* c) { return kOverlap(c); }

}  // namespace adjoint

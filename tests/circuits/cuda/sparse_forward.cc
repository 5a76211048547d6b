// Runs a forward plan from |0...0> on a state too large to hold, of which few pages are touched.
// Reads: the sizes, the plan, the entries, each stage's share, and the indices to print.
#include <sys/mman.h>

#include <iostream>
#include <vector>

#include "jobs.h"

using namespace adjoint;

int64_t next() {
  int64_t number;
  std::cin >> number;
  return number;
}

int main() {
  std::vector<uint32_t> plan(next());
  int64_t qubits = next(), passes = next(), pass_count = next();
  std::vector<Complex<double>> entries(next()), coefficients(4 * pass_count);
  for (uint32_t& word : plan) word = next();
  for (auto& entry : entries) std::cin >> entry.re >> entry.im;
  void* memory = mmap(nullptr, sizeof(Complex<double>) << qubits, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return 2;
  auto* state = static_cast<Complex<double>*>(memory);

  Fuse<double> fuse{plan.data(), Place(passes), pass_count, 1, {entries.data()}, {coefficients.data()}};
  launch(nullptr, {pass_count / kWarp + 1, kWarp, 0}, fuse);
  Sweep<double, false> job{{plan.data()}, fuse.entries, fuse.coefficients, {state}, true};
  for (int64_t stages = next(); stages--; job.from_zero = false) {
    Share& share = job.share;
    std::cin >> share.tile >> share.thread_bits;
    launch(nullptr, {1, 1 << share.thread_bits, size_t(128) << share.thread_bits}, job);
  }
  std::cout.precision(17);
  for (int64_t index; std::cin >> index;) std::cout << state[index].re << " " << state[index].im << "\n";
}

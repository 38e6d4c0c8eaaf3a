// Checks the CPU backend against the formula without Python, for cross-compiled builds.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "core/dispatch.h"
#include "cpu/backend.h"

using namespace reject_ops;

namespace {

struct Brain {
  uint16_t bits = 0;
  Brain() = default;
  explicit Brain(float x) {
    uint32_t all;
    std::memcpy(&all, &x, 4);
    bits = all >> 16;
  }
  explicit operator double() const {
    uint32_t all = uint32_t{bits} << 16;
    float x;
    std::memcpy(&x, &all, 4);
    return x;
  }
};

constexpr double kCost = 0.2, kQ = 0.7;

// Phi(u, j), and `weight` times its gradient added to `gradient`.
double phi_of(Phi phi, const std::vector<double>& u, size_t j, double weight,
              std::vector<double>& gradient) {
  double total = 0, squares = 0, distance = 0;
  for (double x : u) total += std::exp(x);
  auto p = [&](size_t k) { return std::exp(u[k]) / total; };
  for (size_t k = 0; k < u.size(); ++k) squares += p(k) * p(k);
  for (size_t k = 0; k < u.size(); ++k) {
    double miss = (phi == Phi::kLeastSquares ? u[k] : p(k)) - (k == j);
    distance += miss * miss;
    gradient[k] += weight * (phi == Phi::kCrossEntropy  ? miss
                             : phi == Phi::kGeneralized ? std::pow(p(j), kQ) * miss
                             : phi == Phi::kSquared     ? 2 * p(k) * (miss - squares + p(j))
                                                        : 2 * miss);
  }
  if (phi == Phi::kCrossEntropy) return -std::log(p(j));
  return phi == Phi::kGeneralized ? (1 - std::pow(p(j), kQ)) / kQ : distance;
}

enum class Kind { kLabel, kFewLabels, kProbabilities };

// A soft target gives a quarter of each row to class 0.
template <class Stored>
bool check(Dtype dtype, double rounding, Phi phi, int64_t rows, int64_t width, bool transposed,
           Kind kind) {
  using C = Compute<Stored>;
  std::mt19937 random(rows + width);
  std::normal_distribution<float> normal(0, 2);
  std::vector<Stored> u(rows * width), gradient(u.size());
  std::vector<int64_t> target(rows);
  for (Stored& x : u) x = Stored(normal(random));
  for (int64_t& y : target) y = random() % (width - 1);

  const Layout layout{1, {rows}, {transposed ? 1 : width}, transposed ? rows : 1};
  const Moment moment = phi == Phi::kSquared        ? Moment::kExpSquared
                        : phi == Phi::kLeastSquares ? Moment::kLogitSquares
                                                    : Moment::kNone;
  const PerRow one{nullptr, 0, 1};
  const Logits logits{u.data(), dtype, layout, rows * width, rows, width - 1,
                      1,        one,   0,      moment,       one};
  const Labels labels{target.data(), -100, 0};
  std::vector<C> fields(9 * rows);
  const Table table{fields.data(), rows};
  C loss, divisor;
  const cpu::Backend backend({1, 0});
  const Objective objective{
      phi,     width - 1,     0,  {nullptr, 0, kCost}, {nullptr, 0, kQ}, nullptr,
      nullptr, Anchor::kNone, one};
  const Losses losses{&loss, false, false, &divisor};
  const Gradient out{gradient.data(), layout, {nullptr, 0, 1024}, one};
  const double moved = kind == Kind::kLabel ? 0 : 0.25;
  if (kind == Kind::kLabel) {
    backend.forward(&logits, labels, table, dtype, objective, losses);
    backend.expand(logits, labels, table, out);
  } else {
    std::vector<Stored> probabilities(u.size());
    std::vector<int64_t> few, columns(2 * rows);
    std::vector<C> weights;
    for (int64_t i = 0; i < rows; ++i) {
      few.insert(few.end(), {0, target[i]}),
          weights.insert(weights.end(), {C(moved), C(1 - moved)});
      probabilities[layout.offset(i)] = Stored(float(moved));
      probabilities[layout.offset(i) + target[i] * layout.class_stride] =
          Stored(float(target[i] ? 1 - moved : 1));
    }
    SoftProblem problem{logits, objective, {}, {}};
    if (kind == Kind::kFewLabels) {
      problem.few = {few.data(), weights.data(), rows, 2, -100, columns.data()};
    } else {
      problem.probabilities = {{probabilities.data(), dtype, layout, rows * width}, {}, 1, 0};
    }
    backend.soft_forward(problem, table, losses, out);
  }

  double want_loss = 0, error = 0, size = 0;
  for (int64_t i = 0; i < rows; ++i) {
    auto at = [&](int64_t k) { return layout.offset(i) + k * layout.class_stride; };
    std::vector<double> row(width), want(width);
    for (int64_t k = 0; k < width; ++k) row[k] = double(u[at(k)]);
    want_loss += (1 - moved) * phi_of(phi, row, target[i], 1024 * (1 - moved), want);
    want_loss += moved * phi_of(phi, row, 0, 1024 * moved, want);
    want_loss += (1 - kCost) * phi_of(phi, row, width - 1, 1024 * (1 - kCost), want);
    for (int64_t k = 0; k < width; ++k) {
      error += std::pow(double(gradient[at(k)]) - want[k], 2), size += want[k] * want[k];
    }
  }
  const double tolerance = sizeof(C) == 8 ? 1e-9 : 1e-5;
  if (std::abs(loss / want_loss - 1) <= tolerance &&
      std::sqrt(error / size) <= tolerance + rounding) {
    return true;
  }
  std::printf("wrong: dtype %d, phi %d, kind %d, %d x %d\n", int(dtype), int(phi), int(kind),
              int(rows), int(width));
  return false;
}

// A sampled step's kernels, on whole numbers that every type holds exactly.
template <class Stored>
bool check_sampled(Dtype dtype) {
  using C = Compute<Stored>;
  constexpr int64_t kRows = 7, kFeatures = 11, kWidth = 301, kDrawn = kWidth / 4 + 1;
  constexpr int64_t kSlots = kDrawn + 1;
  std::mt19937 random(0);
  std::vector<C> states(kRows * kFeatures), d_hidden(states.size());
  std::vector<Stored> hidden(states.size()), weight(kWidth * kFeatures), d_weight(weight.size());
  for (size_t i = 0; i < states.size(); ++i) hidden[i] = Stored(float(states[i] = random() % 3));
  for (Stored& x : weight) x = Stored(float(random() % 3));
  auto matrix = [&](void* data, int64_t rows, int64_t columns) {
    return cpu::Matrix{data, dtype, rows, columns, columns};
  };
  const cpu::Matrix classes = matrix(weight.data(), kWidth, kFeatures);
  const cpu::Backend backend({1, 0});
  std::vector<Stored> u(kRows * kWidth), picked(kRows * kSlots);
  backend.multiply(matrix(states.data(), kRows, kFeatures), classes, nullptr,
                   matrix(u.data(), kRows, kWidth));

  // At a rate of 0, every class has the fewest ticks: here a chance of a quarter.
  std::vector<C> shift(kRows, 44), rate(kRows, 0), ones(picked.size(), 1);
  std::vector<int64_t> position(kRows);
  for (int64_t i = 0; i < kRows; ++i) position[i] = i % 4 * cpu::kCertain / 4;
  std::vector<int32_t> columns(picked.size(), kWidth);
  const PerRow one{nullptr, 0, 1};
  const Layout layout{1, {kRows}, {kWidth}, 1};
  backend.sample(
      {u.data(), dtype, layout, kRows * kWidth, kRows, kWidth, 0, one, 0, Moment::kNone, one},
      {nullptr, -1, 0}, {shift.data(), rate.data(), cpu::kCertain / 4, position.data()},
      {columns.data(), picked.data(), kRows, kSlots, kDrawn}, 0);
  const cpu::Picks picks{columns.data(), ones.data(), kRows, kSlots, kDrawn};
  backend.gather(picks, classes, matrix(d_hidden.data(), kRows, kFeatures));
  backend.scatter(picks, matrix(hidden.data(), kRows, kFeatures), nullptr, 0,
                  matrix(d_weight.data(), kWidth, kFeatures));

  bool right = true;
  std::vector<double> want(weight.size());
  for (int64_t i = 0; i < kRows; ++i) {
    for (int64_t k = 3 - i % 4, slot = i * kSlots; k < kWidth; k += 4, ++slot) {
      double logit = 0;
      for (int64_t d = 0; d < kFeatures; ++d) {
        const double entry = double(weight[k * kFeatures + d]), state = states[i * kFeatures + d];
        logit += entry * state, want[k * kFeatures + d] += state;
        d_hidden[i * kFeatures + d] -= entry;
      }
      right &= columns[slot] == k && double(picked[slot]) == logit;
    }
  }
  for (C left : d_hidden) right &= left == 0;
  for (size_t i = 0; i < want.size(); ++i) right &= double(d_weight[i]) == want[i];
  if (!right) std::printf("wrong: dtype %d, sampled\n", int(dtype));
  return right;
}

}  // namespace

int main() {
  bool right = check_sampled<float>(Dtype::kFloat32) && check_sampled<double>(Dtype::kFloat64) &&
               check_sampled<Brain>(Dtype::kBFloat16) && check_sampled<__fp16>(Dtype::kFloat16);
  for (Phi phi : {Phi::kCrossEntropy, Phi::kGeneralized, Phi::kSquared, Phi::kLeastSquares}) {
    for (int64_t width : {2, 11, 50, 1001, 33001}) {
      for (bool transposed : {false, true}) {
        for (Kind kind : {Kind::kLabel, Kind::kFewLabels, Kind::kProbabilities}) {
          const int64_t rows = width > 1001 ? 1 : 21;
          right &= check<float>(Dtype::kFloat32, 0, phi, rows, width, transposed, kind);
          right &= check<double>(Dtype::kFloat64, 0, phi, rows, width, transposed, kind);
          right &= check<Brain>(Dtype::kBFloat16, 0x1p-8, phi, rows, width, transposed, kind);
          right &= check<__fp16>(Dtype::kFloat16, 0x1p-11, phi, rows, width, transposed, kind);
        }
      }
    }
  }
  std::printf("%s is %s\n", cpu::instruction_sets()[0].c_str(), right ? "right" : "wrong");
  return !right;
}

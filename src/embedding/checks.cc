#include "src/embedding/checks.h"

#include <cmath>
#include <string>
#include <variant>

#include "emberkv/errors.h"
#include "src/embedding/initializer.h"

namespace emberkv::detail {
namespace {

using Need = Checks::Need;
using Role = Checks::Role;
using std::to_string;

/// Checks the numbers of an initializer or optimizer. Each test is written so that a NaN fails it.
class NumberChecks {
 public:
  explicit NumberChecks(std::size_t table) : table_(table) {}

  void require(bool holds, const std::string& otherwise) const {
    if (holds) return;
    throw InvalidArgument("Embeddings: in tables[" + to_string(table_) + "], " + otherwise);
  }

  void operator()(const Constant& c) const { finite("the initializer's value", c.value); }
  void operator()(const Uniform& u) const {
    finite("the initializer's high - low", u.high - u.low);
    require(u.low <= u.high, "the initializer's low is above its high");
  }
  void operator()(const Normal& n) const {
    finite("the initializer's mean", n.mean);
    positive("the initializer's deviation", n.deviation);
  }
  void operator()(const TruncatedNormal& n) const {
    (*this)(Normal{n.mean, n.deviation});
    const InitialValues values(n);
    require(values.to - values.from >= 1e-4F,
            "the initializer's low and high leave less than 0.01% of its normal distribution");
  }

  void operator()(const Sgd& o) const {
    not_negative("lr", o.lr);
    not_negative("weight_decay", o.weight_decay);
  }
  void operator()(const Adagrad& o) const {
    (*this)(Sgd{o.lr, o.weight_decay});
    not_negative("eps", o.eps);
    not_negative("initial_accumulator", o.initial_accumulator);
    require(o.eps + o.initial_accumulator > 0, "eps and initial_accumulator are both 0");
  }
  void operator()(const Adam& o) const {
    (*this)(Sgd{o.lr, o.weight_decay});
    positive("eps", o.eps);
    require(o.beta1 >= 0 && o.beta1 < 1, "beta1 is not in [0, 1)");
    require(o.beta2 >= 0 && o.beta2 < 1, "beta2 is not in [0, 1)");
  }
  void operator()(const Ftrl& o) const {
    not_negative("lr", o.lr);
    not_negative("beta", o.beta);
    not_negative("l1", o.l1);
    not_negative("l2", o.l2);
    not_negative("initial_accumulator", o.initial_accumulator);
  }

 private:
  void finite(const std::string& name, float x) const {
    require(std::isfinite(x), name + " is not finite");
  }
  void not_negative(const std::string& name, float x) const {
    finite(name, x);
    require(x >= 0, name + " is negative");
  }
  void positive(const std::string& name, float x) const {
    finite(name, x);
    require(x > 0, name + " is not above 0");
  }

  std::size_t table_;
};

void check_feature(const Checks& checks, const Feature& feature) {
  checks.at_most("size", feature.size, "kMaxBatch", kMaxBatch);
  checks.at_most("bags", feature.bags, "kMaxBatch", kMaxBatch);
  if (feature.pooling < Pooling::kNone || feature.pooling > Pooling::kMean) {
    checks.fail("pooling is not a Pooling");
  }
  if (feature.pooling == Pooling::kNone && (feature.offsets != nullptr || feature.bags > 0)) {
    checks.fail("it has offsets or bags, but Pooling::kNone");
  }
  if (feature.pooling != Pooling::kNone && feature.bags == 0 && feature.size > 0) {
    checks.fail("it has ids, but its offsets name no bag");
  }
}

void check_inputs(Checks& checks, const Feature& feature) {
  if (feature.weights != nullptr && feature.pooling != Pooling::kSum) {
    checks.fail("weights are set, but only Pooling::kSum takes them");
  }
  const std::size_t end = feature.bags > 0 && feature.offsets_include_end ? 1 : 0;
  checks.array("ids", feature.ids, feature.size, Role::kInput, Need::kRequired);
  checks.array("offsets", feature.offsets, feature.bags + end, Role::kInput, Need::kRequired);
  checks.array("weights", feature.weights, feature.size, Role::kInput, Need::kOptional);
}

}  // namespace

void check_table(const EmbeddingTable& table, std::size_t number) {
  const NumberChecks checks(number);
  const ElementType type = table.element_type;
  checks.require(type == ElementType::kFloat32 || type == ElementType::kFloat16 ||
                     type == ElementType::kBFloat16,
                 "element_type is not float32, float16 or bfloat16");
  checks.require(table.admit_after >= 1 && table.admit_after <= kMaxAdmitAfter,
                 "admit_after is not in [1, " + to_string(kMaxAdmitAfter) + "]");
  checks.require(table.admit_after > 1 || table.admission_counters == 0,
                 "admission_counters is set, but admit_after is 1");
  checks.require(table.admission_counters <= kMaxAdmissionCounters,
                 "admission_counters is more than " + to_string(kMaxAdmissionCounters));
  std::visit(checks, table.initializer);
  std::visit(checks, table.optimizer);
}

void check_lr(const Checks& checks, float lr) {
  if (!std::isfinite(lr) || lr < 0) checks.fail("lr is negative or not finite");
}

Span checked_span(Checks& checks, StepKind kind, const Feature& feature, Matrix<const float> matrix,
                  const Learner& learner, Policy policy) {
  check_feature(checks, feature);
  Span span{};
  span.table = static_cast<uint32_t>(feature.table);
  span.shape = learner.shape;
  span.size = static_cast<uint32_t>(feature.size);
  if (kind == StepKind::kPrefetch) {
    checks.array("ids", feature.ids, feature.size, Role::kInput, Need::kRequired);
    span.ids = feature.ids;
    return span;
  }

  span.lines = static_cast<uint32_t>(feature.output_rows());
  span.pooling = feature.pooling;
  span.values = const_cast<float*>(matrix.values);  // Gradients are only read.
  span.stride = matrix.stride != 0 ? matrix.stride : learner.dim;

  const bool backward = kind == StepKind::kBackward;
  checks.at_most("the table's dim", learner.dim, "the stride", span.stride);
  checks.at_most("the stride", span.stride, "kMaxBatch", kMaxBatch);
  checks.array(backward ? "its gradient" : "its output", span.values,
               span.lines > 0 ? (span.lines - 1) * span.stride + learner.dim : 0,
               backward ? Role::kInput : Role::kOutput,
               backward ? Need::kOptional : Need::kRequired);
  if (backward) return span;

  check_inputs(checks, feature);
  span.ids = feature.ids;
  span.offsets = feature.offsets;
  span.offsets_include_end = feature.offsets_include_end;
  span.weights = feature.weights;
  if (policy != Policy::kCustom && feature.scores != nullptr) {
    checks.fail("scores are set, but only a table with Policy::kCustom takes them");
  }
  if (policy == Policy::kCustom && kind == StepKind::kForward) {
    checks.array("scores", feature.scores, feature.size, Role::kInput, Need::kRequired);
    span.scores = feature.scores;
  }
  return span;
}

}  // namespace emberkv::detail

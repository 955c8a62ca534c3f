#include "src/embedding/input/checks.h"

#include <cmath>
#include <set>
#include <string>
#include <variant>

#include "emberkv/errors.h"
#include "src/embedding/trainer/initializer.h"

namespace emberkv::detail {
namespace {

using Need = Checks::Need;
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

void check_pooling(const Checks& checks, Pooling pooling) {
  if (pooling < Pooling::kNone || pooling > Pooling::kMean) checks.fail("pooling is not a Pooling");
}

void check_feature(const Checks& checks, const Feature& feature) {
  checks.at_most("size", feature.size, "kMaxBatch", kMaxBatch);
  checks.at_most("bags", feature.bags, "kMaxBatch", kMaxBatch);
  check_pooling(checks, feature.pooling);
  if (feature.pooling == Pooling::kNone && (feature.offsets != nullptr || feature.bags > 0)) {
    checks.fail("it has offsets or bags, but Pooling::kNone");
  }
  if (feature.pooling != Pooling::kNone && feature.bags == 0 && feature.size > 0) {
    checks.fail("it has ids, but its offsets name no bag");
  }
}

/// The arrays of a feature or a flat batch, which has this many bags and offsets.
template <class Ids>
void check_arrays(Checks& checks, const Ids& ids, std::size_t bags, std::size_t offsets) {
  if (ids.offsets == nullptr && bags > 0 && ids.size % bags != 0) {
    checks.fail("offsets is null, but " + to_string(ids.size) + " ids do not make " +
                to_string(bags) + " bags of one size");
  }
  checks.array("ids", ids.ids, ids.size, Checks::Usage::kInput, Need::kRequired);
  checks.array("offsets", ids.offsets, offsets, Checks::Usage::kInput, Need::kOptional);
  checks.array("weights", ids.weights, ids.size, Checks::Usage::kInput, Need::kOptional);
}

void check_scores(Checks& checks, Purpose purpose, const Score* scores, std::size_t size,
                  bool custom) {
  if (!custom && scores != nullptr) {
    checks.fail("scores are set, but only a table with Policy::kCustom takes them");
  }
  const bool needed = custom && purpose == Purpose::kUse;
  checks.array("scores", scores, size, Checks::Usage::kInput,
               needed ? Need::kRequired : Need::kOptional);
}

AnyMatrix checked_matrix(Checks& checks, Purpose purpose, const Matrices& matrices, std::size_t i,
                         std::size_t output_rows, std::size_t width, Need gradient) {
  checks.at_most("the stride", matrices[i].stride, "kMaxBatch", kMaxBatch);
  const AnyMatrix matrix = matrix_of(matrices, i, width);
  checks.at_most("the width of a row", width, "the stride", matrix.stride);
  const bool backward = purpose == Purpose::kBackward;
  const auto check = [&](const auto* values) {
    checks.array(backward ? "its gradient" : "its output", values,
                 output_rows > 0 ? (output_rows - 1) * matrix.stride + width : 0,
                 backward ? Checks::Usage::kInput : Checks::Usage::kOutput,
                 backward ? gradient : Need::kRequired);
  };
  if (matrix.type == ElementType::kFloat32) {
    check(reinterpret_cast<const float*>(matrix.values));
  } else {
    check(reinterpret_cast<const Float16*>(matrix.values));
  }
  return matrix;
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
  check_optimizer(table.optimizer, number);
}

void check_optimizer(const Optimizer& optimizer, std::size_t table) {
  std::visit(NumberChecks(table), optimizer);
}

void check_lr(const Checks& checks, float lr) {
  if (!std::isfinite(lr) || lr < 0) checks.fail("lr is negative or not finite");
}

FeatureView checked_view(Checks& checks, Purpose purpose, Feature feature, const Matrices& matrices,
                         std::size_t i, const TableTrainer& trainer, Policy policy) {
  check_feature(checks, feature);
  if (purpose == Purpose::kPrefetch) feature = {feature.table, feature.ids, feature.size};
  FeatureView view = view_of(feature);
  view.number = static_cast<uint32_t>(i);
  if (purpose != Purpose::kPrefetch) {
    view.matrix = checked_matrix(checks, purpose, matrices, i, view.output_rows, trainer.dim,
                                 Need::kOptional);
  }
  if (purpose == Purpose::kBackward) return view;

  if (feature.weights != nullptr && feature.pooling != Pooling::kSum) {
    checks.fail("weights are set, but only Pooling::kSum takes them");
  }
  const std::size_t end = feature.bags > 0 && feature.offsets_include_end ? 1 : 0;
  check_arrays(checks, feature, feature.bags, feature.bags + end);
  check_scores(checks, purpose, feature.scores, feature.size, policy == Policy::kCustom);
  return view;
}

AnyMatrix check_flat_batch(Checks& checks, Purpose purpose, const FlatLayout& layout,
                           const FlatBatch& batch, const Matrices& matrices) {
  checks.at_most("batch.features", batch.features, "kMaxBatch", kMaxBatch);
  checks.at_most("batch.bags", batch.bags, "kMaxBatch", kMaxBatch);
  const std::size_t bags = batch.features * batch.bags;
  check_totals(checks, batch.size, bags);
  if (batch.features < layout.features ||
      (!layout.pooled && batch.features != layout.columns.size())) {
    checks.fail("the batch has " + to_string(batch.features) + " features, but the layout is for " +
                to_string(layout.pooled ? layout.features : layout.columns.size()));
  }
  if (bags == 0 && batch.size > 0) checks.fail("the batch has ids, but no bags");
  if (purpose != Purpose::kBackward) {
    if (batch.weights != nullptr && (layout.takes_mean || !layout.pooled)) {
      checks.fail("weights are set, but only Pooling::kSum takes them");
    }
    check_arrays(checks, batch, bags, bags + 1);
    check_scores(checks, purpose, batch.scores, batch.size, layout.takes_scores);
  }
  if (purpose == Purpose::kPrefetch) return {};
  return checked_matrix(checks, purpose, matrices, 0, layout.pooled ? batch.bags : batch.size,
                        layout.width, Need::kRequired);
}

// NOLINTNEXTLINE(readability-non-const-parameter)
void throw_fault(const Checks& checks, Fault* fault, bool from_earlier_call) {
  const Fault found = __atomic_exchange_n(fault, kNoFault, __ATOMIC_RELAXED);
  if (found == kNoFault) return;
  const std::string when = from_earlier_call ? "in an earlier call, " : "";
  if (found == kWrongTape)
    checks.fail(when + "the tape is not that of a forward on these features");
  if (found == kAbandoned) {
    checks.fail(
        "a replay of a CUDA graph gave NaN and changed no row, because some rank's batch had bad "
        "offsets, or far more ids for one owner than for the others. Run such batches eagerly");
  }
  checks.fail(when + "the offsets of features[" + to_string(found - 1) +
              "] must rise from 0 to at most the number of ids, and an included end must equal it");
}

void check_totals(const Checks& checks, std::size_t ids, std::size_t output_rows) {
  checks.at_most("the number of ids", ids, "kMaxBatch", kMaxBatch);
  checks.at_most("the number of output rows", output_rows, "kMaxBatch", kMaxBatch);
}

FlatLayout checked_layout(const Checks& checks, const std::vector<Column>& columns,
                          const std::vector<EmbeddingTable>& tables,
                          const std::vector<TableTrainer>& trainers, bool scatters) {
  if (columns.empty()) checks.fail("there are no columns");
  FlatLayout layout;
  layout.columns = columns;
  layout.pooled = columns[0].pooling != Pooling::kNone;
  std::set<std::size_t> named;
  for (const auto& [feature, table, pooling] : columns) {
    checks.at_most("a column's table", table, "the last table's number", tables.size() - 1);
    checks.at_most("a column's feature", feature, "kMaxBatch", kMaxBatch);
    check_pooling(checks, pooling);
    const TableTrainer& trainer = trainers[table];
    if (!named.insert(feature).second)
      checks.fail("two columns name feature " + to_string(feature));
    if (layout.pooled != (pooling != Pooling::kNone)) checks.fail("only some columns are pooled");
    if (!layout.pooled && !scatters && trainer.dim != trainers[columns[0].table].dim) {
      checks.fail("the columns are unpooled, but their tables differ in dim");
    }
    const std::size_t column = layout.pooled ? layout.width : 0;
    layout.batch_layout.add({static_cast<uint32_t>(feature), static_cast<uint32_t>(table),
                             trainer.dim_group, trainer.dim, pooling,
                             static_cast<uint32_t>(column)});
    layout.width = column + trainer.dim;
    layout.takes_mean |= pooling == Pooling::kMean;
    layout.takes_scores |= tables[table].options.policy == Policy::kCustom;
  }
  checks.at_most("the width of the output", layout.width, "kMaxBatch", kMaxBatch);
  layout.features = *named.rbegin() + 1;
  layout.batch_layout.close();
  for (std::size_t k = 0; k < columns.size(); ++k) {
    layout.in_order &= layout.batch_layout.fields()[k].number == k;
  }
  return layout;
}

}  // namespace emberkv::detail

// A call's first pass: it copies the features' ids into one batch, and checks their offsets.
#pragma once

#include "src/embedding/step.h"

namespace emberkv::detail {

struct ReadFeatures : Step {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (i < size) read_id(i);
    if (i < lines) check_bag(i);
  }

  EMBERKV_SHARED void read_id(size_t position) const {
    const Span& span = spans.spans[spans.with_position(position)];
    const auto i = static_cast<uint32_t>(position - span.first);
    Origin origin{i, 1};
    if (span.kept_origins != nullptr) {
      if (*span.kept_seal != span.expected_seal) spoil(kNoFault);
      origin = {span.kept_origins[i].line - span.kept_first_line, span.kept_origins[i].factor};
    } else if (span.pooled()) {
      origin.line = span.bag_of(i);
      if (span.weights != nullptr) origin.factor = span.weights[i];
      if (span.pooling == Pooling::kMean) {
        // Unsigned, because the offsets are not yet checked and the difference could overflow.
        const auto end = static_cast<uint64_t>(span.bag_start(origin.line + 1));
        origin.factor /=
            static_cast<float>(end - static_cast<uint64_t>(span.bag_start(origin.line)));
      }
    }
    record.origins[position] = {span.first_line + origin.line, origin.factor};
    record.ids[position] = span.ids[i];
    tables[position] = span.table;
    if (search.slots != nullptr) search.clear(position);
    if (span.scores != nullptr) scores[position] = span.scores[i];
  }

  EMBERKV_SHARED void check_bag(size_t line) const {
    const Span& span = spans.spans[spans.with_line(line)];
    if (span.offsets == nullptr) return;
    const size_t bag = line - span.first_line;
    const bool ends_wrong =
        bag + 1 == span.lines && span.offsets_include_end && span.offsets[span.lines] != span.size;
    if (span.offsets[0] != 0 || span.bag_start(bag) > span.bag_start(bag + 1) || ends_wrong) {
      spoil(1 + span.number);
    }
  }

  LeaderSearch search;  // Empty for a lookup.
};

template <class Queue>
void read_features(const Queue& queue, const Lineup& lineup, const Step& step,
                   const LeaderSearch& search = {}) {
  upload_lineup(queue, lineup, step, step.record.seal);
  queue.for_each(std::max(step.size, step.lines), ReadFeatures{step, search});
}

}  // namespace emberkv::detail

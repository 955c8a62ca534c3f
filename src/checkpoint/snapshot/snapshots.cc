#include "src/checkpoint/snapshot/snapshots.h"

#include "src/dispatch/make_on.h"

namespace emberkv::detail {

std::unique_ptr<Snapshots> Snapshots::of(TableCore& table, const Training& training,
                                         RowBaseline* rows) {
  return make_on<Snapshots, SnapshotsOn>(table.options().device, &table, training, rows);
}

}  // namespace emberkv::detail

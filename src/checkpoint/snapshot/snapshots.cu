#include "src/checkpoint/snapshot/snapshots.h"
#include "src/dispatch/make_on_gpu.cuh"

namespace emberkv::detail {

template std::unique_ptr<Snapshots> make_on_gpu<Snapshots, SnapshotsOn>(TableCore* const&,
                                                                        const Training&,
                                                                        RowBaseline* const&);

}  // namespace emberkv::detail

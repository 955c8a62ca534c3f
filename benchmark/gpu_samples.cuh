// One sample of each GPU case: make a batch, time one call, check its result, and leave the table
// at its load. Each returns seconds.
#pragma once

#include "benchmark/gpu_bench.cuh"

namespace emberkv::bench {

double find(GpuBench& bench, Mix mix);
double contains(GpuBench& bench, Mix mix);
double find_rows(GpuBench& bench, Mix mix);
double upsert(GpuBench& bench, Mix mix);
double upsert_and_evict(GpuBench& bench, Mix mix);
double find_or_insert(GpuBench& bench, Mix mix);
double assign(GpuBench& bench, Mix mix);
double scatter_add(GpuBench& bench, Mix mix);
double erase(GpuBench& bench, Mix mix);
double export_page(GpuBench& bench, Mix mix);

// By the host's clock, around the call and a wait for the stream.
double wall_find(GpuBench& bench, Mix mix, size_t n);
double wall_find_or_insert(GpuBench& bench, Mix mix, size_t n);

// The floors: what the memory system needs with no hash table in the way.
double floor_gather(GpuBench& bench, Mix mix);
double floor_scatter(GpuBench& bench, Mix mix);
double floor_probe(GpuBench& bench, Mix mix);
double floor_copy(GpuBench& bench, Mix mix);

}  // namespace emberkv::bench

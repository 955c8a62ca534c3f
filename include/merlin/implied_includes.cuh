// What HierarchicalKV's main header brings in on the side. Programs use it without asking for it.
#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <chrono>
#include <functional>
#include <iostream>
#include <limits>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <tuple>
#include <vector>

#ifdef __CUDACC__
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>
#endif

using std::cerr;  // NOLINT(misc-unused-using-decls)
using std::endl;  // NOLINT(misc-unused-using-decls)

# For CMake projects, which link the targets that docs/dependency.md lists, and for `pip install`.
# The C++ tests, benchmark and examples are built with Bazel.
cmake_minimum_required(VERSION 3.24)
project(emberkv VERSION 0.1.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(CUDAToolkit QUIET)
option(EMBERKV_CUDA "Build the GPU backend" ${CUDAToolkit_FOUND})
message(STATUS "EmberKV's GPU backend (EMBERKV_CUDA): ${EMBERKV_CUDA}")

if(EMBERKV_CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The last also as PTX, for later GPUs.
    if(CUDAToolkit_VERSION VERSION_LESS 12.8)
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    else()
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)
    endif()
  endif()
  enable_language(CUDA)
endif()

# Makes emberkv::NAME from the sources under the given folders of src/.
function(emberkv_library name)
  list(TRANSFORM ARGN REPLACE ".+" "src/\\0/*.c[cu]" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS ${patterns})
  if(EMBERKV_CUDA)
    list(REMOVE_ITEM sources src/backend/cuda/no_gpu.cc)
  else()
    list(FILTER sources EXCLUDE REGEX "\\.cu$|^src/backend/cuda/(current_gpu|stream_order)")
  endif()

  set(target emberkv_${name})
  add_library(${target} STATIC ${sources})
  add_library(emberkv::${name} ALIAS ${target})
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
  target_compile_features(${target} INTERFACE cxx_std_17)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 17 CXX_EXTENSIONS OFF CUDA_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
  if(EMBERKV_CUDA)
    target_compile_definitions(${target} PRIVATE EMBERKV_WITH_CUDA)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
endfunction()

emberkv_library(emberkv backend memory store sync table)
emberkv_library(embeddings embedding)
target_link_libraries(emberkv_embeddings PUBLIC emberkv::emberkv)

# For custom.h and device_view.h, whose kernels the caller compiles.
add_library(emberkv_custom INTERFACE)
add_library(emberkv::custom ALIAS emberkv_custom)
target_compile_options(emberkv_custom INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
target_link_libraries(emberkv_custom INTERFACE emberkv::emberkv)

if(EMBERKV_CUDA)
  emberkv_library(hkv merlin)
  # Its headers call the CUDA runtime, and have kernels too.
  target_link_libraries(emberkv_hkv PUBLIC emberkv::custom CUDA::cudart_static)
endif()

include(cmake/conda_environment.cmake)
include(cmake/find_rocksdb.cmake)
message(STATUS "RocksDB, for EmberKV's DiskStore: ${EMBERKV_ROCKSDB_INCLUDE}")
if(EMBERKV_ROCKSDB_INCLUDE AND EMBERKV_ROCKSDB_LIBRARIES)
  emberkv_library(disk_store disk_store)
  target_include_directories(emberkv_disk_store SYSTEM PRIVATE ${EMBERKV_ROCKSDB_INCLUDE})
  target_link_libraries(emberkv_disk_store
    PUBLIC emberkv::emberkv PRIVATE ${EMBERKV_ROCKSDB_LIBRARIES})
endif()

# A project that includes this one must ask for it, because it may download its two libraries.
option(EMBERKV_CHECKPOINT "Build emberkv::checkpoint and ::serving, with nlohmann_json and xxHash"
  ${PROJECT_IS_TOP_LEVEL})
if(EMBERKV_CHECKPOINT)
  include(cmake/find_header.cmake)
  emberkv_find_header(EMBERKV_JSON_INCLUDE nlohmann/json.hpp)
  emberkv_find_header(EMBERKV_XXHASH_INCLUDE xxhash.h)
  emberkv_library(checkpoint checkpoint)
  target_include_directories(emberkv_checkpoint SYSTEM PRIVATE
    ${EMBERKV_JSON_INCLUDE} ${EMBERKV_XXHASH_INCLUDE})
  target_link_libraries(emberkv_checkpoint PUBLIC emberkv::embeddings)
  emberkv_library(serving serving)
  target_link_libraries(emberkv_serving PUBLIC emberkv::checkpoint)
endif()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  emberkv_library(routing routing)
  target_link_libraries(emberkv_routing PUBLIC emberkv::embeddings)
  add_subdirectory(python/binding)
elseif(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

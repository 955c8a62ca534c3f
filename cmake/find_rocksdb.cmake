# Sets EMBERKV_ROCKSDB_INCLUDE and EMBERKV_ROCKSDB_LIBRARIES, or leaves them false.

# The Python package takes conda-forge's static build, and so needs nothing installed beside it.
function(emberkv_fetch_rocksdb)
  emberkv_conda_environment(prefix rocksdb)
  if(NOT prefix)
    return()
  endif()
  set(libraries rocksdb bz2 lz4 z zstd)
  list(TRANSFORM libraries REPLACE ".+" "${prefix}/lib/lib\\0.a")

  # It does not link with a C++ library from before GCC 12.
  set(probe ${PROJECT_BINARY_DIR}/rocksdb_probe.cc)
  file(WRITE ${probe} "extern \"C\" void rocksdb_open(); int main() { rocksdb_open(); }")
  try_compile(links ${PROJECT_BINARY_DIR} SOURCES ${probe} ${PROJECT_SOURCE_DIR}/cmake/no_snappy.cc
    LINK_LIBRARIES ${libraries} Threads::Threads ${CMAKE_DL_LIBS})
  if(links)
    add_library(emberkv_no_snappy STATIC cmake/no_snappy.cc)
    set_target_properties(emberkv_no_snappy PROPERTIES POSITION_INDEPENDENT_CODE ON)
    set(EMBERKV_ROCKSDB_INCLUDE ${prefix}/include PARENT_SCOPE)
    set(EMBERKV_ROCKSDB_LIBRARIES ${libraries} emberkv_no_snappy ${CMAKE_DL_LIBS} PARENT_SCOPE)
  endif()
endfunction()

if(SKBUILD AND NOT EMBERKV_ROCKSDB_LIBRARIES)
  emberkv_fetch_rocksdb()
endif()
find_path(EMBERKV_ROCKSDB_INCLUDE rocksdb/c.h)
find_library(EMBERKV_ROCKSDB_LIBRARIES rocksdb)

# An old one, as Ubuntu 22.04 has, must not break the build of the rest.
if(EMBERKV_ROCKSDB_INCLUDE)
  file(STRINGS ${EMBERKV_ROCKSDB_INCLUDE}/rocksdb/c.h is_recent REGEX rocksdb_batched_multi_get_cf)
  if(NOT is_recent)
    set(EMBERKV_ROCKSDB_INCLUDE too-old-NOTFOUND)
  endif()
endif()

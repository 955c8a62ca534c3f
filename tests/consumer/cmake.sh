#!/usr/bin/env bash
# The CMake routes. tests/consumer/run sources this file, and sets these:
: "${root:?}" "${archive:?}" "${cuda:?}"

# Unpacks the release where the page's commands expect it.
prepare_cmake() {
  PATH=$("$root/tools/environment" python)/bin:$PATH
  export CMAKE_GENERATOR=Ninja CMAKE_EXPORT_COMPILE_COMMANDS=ON
  mkdir -p path/to/emberkv
  tar -xf "$archive" -C path/to/emberkv --strip-components=1
  write_sources
}

test_package() {
  prepare_cmake
  block install >install.sh
  local arch=${CUDAARCHS:-90}
  $cuda || sed -i 's/CMAKE_CUDA_ARCHITECTURES=90/EMBERKV_CUDA=OFF/' install.sh
  sed -i "s/=90/=$arch/; s/^cmake -S/cmake -DCMAKE_CXX_FLAGS_RELEASE=-O0 -S/" install.sh
  local prefixes
  prefixes=$("$root/tools/environment" checkpoint):$("$root/tools/environment" rocksdb)
  CMAKE_PREFIX_PATH=$prefixes bash -e install.sh >install.log || fail "$(cat install.log)"
  ! $cuda || [[ $(architectures <emberkv-build/compile_commands.json) == "sm_$arch" ]] ||
    fail "CMAKE_CUDA_ARCHITECTURES did not reach nvcc"
  rm -r path emberkv-build # The package must stand alone.

  block package >CMakeLists.txt
  cat >>CMakeLists.txt <<'END'
function(program name library)
  add_executable(${name} ${ARGN} ${name}.cc)
  target_link_libraries(${name} PRIVATE emberkv::${library})
endfunction()
program(private custom EXCLUDE_FROM_ALL)
target_link_libraries(private PRIVATE emberkv::checkpoint)
program(functions custom)
program(saving serving)
program(storing disk_store)
if(emberkv_WITH_CUDA)
  program(merlin hkv)
endif()
END
  block use | bash -e
  check_app build/app
  build/functions
  build/saving
  build/storing
  ! $cuda || build/merlin

  local compile
  compile=$(grep '"command".*/app\.cc' build/compile_commands.json)
  [[ $compile != *cuda* ]] || fail "the app needs CUDA: $compile"
  refused 'arena.h: No such file' cmake --build build --target private
}

# It only generates the build, because test_package compiles the same targets.
test_subdirectory() {
  prepare_cmake
  block package | sed "s|^find_package.*|$(block subdirectory)|" >CMakeLists.txt
  cmake -S . -B build -DEMBERKV_CUDA="$cuda" --log-level=WARNING
  cmake --build build --target CMakeFiles/app.dir/app.cc.o
  ! grep -q src/checkpoint build/compile_commands.json || fail "nobody asked for checkpoints"
}

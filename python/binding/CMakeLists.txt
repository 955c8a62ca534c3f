find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_DOMAIN emberkv
  checkpoint.cc convert.cc embeddings.cc in_memory.cc module.cc options.cc
  parallel_save.cc python_allocator.cc replay.cc routing.cc serving.cc store.cc table.cc)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(_core PRIVATE EMBERKV_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
target_link_libraries(_core PRIVATE emberkv::routing emberkv::serving)
if(TARGET emberkv::disk_store)
  target_compile_definitions(_core PRIVATE EMBERKV_WITH_DISK_STORE)
  target_link_libraries(_core PRIVATE emberkv::disk_store)
  set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
# PyTorch brings its own CUDA runtime, Thrust and CUB, whose symbols must not mix with these.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION emberkv)

nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core>
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt DEPENDS _core)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION emberkv)

# Sets `variable` to the prefix of tools/environments/NAME.txt, or to nothing if it cannot be fetched.
function(emberkv_conda_environment variable name)
  # pip's isolated build hides pip itself through PYTHONPATH, and the installer may need it.
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
            bash ${PROJECT_SOURCE_DIR}/tools/environment ${name}
    OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(${variable} "${prefix}" PARENT_SCOPE)
endfunction()

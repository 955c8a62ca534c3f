# Sets `variable` to the folder that holds one of the headers of src/checkpoint/downloads.json.
function(emberkv_find_header variable header)
  find_path(${variable} ${header})
  if(${variable})
    return()
  endif()

  file(READ ${PROJECT_SOURCE_DIR}/src/checkpoint/downloads.json downloads)
  string(JSON url GET ${downloads} ${header} url)
  string(JSON wanted GET ${downloads} ${header} sha256)
  set(folder ${PROJECT_BINARY_DIR}/downloads)
  file(DOWNLOAD ${url} ${folder}/${header} TLS_VERIFY ON INACTIVITY_TIMEOUT 20)
  file(SHA256 ${folder}/${header} got)

  # Many machines that run `pip install` reach only mirrors of package registries.
  if(NOT got STREQUAL wanted)
    file(REMOVE ${folder}/${header})
    message(STATUS "${url} is out of reach, so EmberKV takes ${header} from conda-forge")
    emberkv_conda_environment(prefix checkpoint)
    if(NOT prefix)
      message(FATAL_ERROR "EmberKV could neither find nor fetch ${header}. Install nlohmann_json "
        "and xxHash and add their prefix to CMAKE_PREFIX_PATH, or set EMBERKV_CHECKPOINT to OFF.")
    endif()
    set(folder ${prefix}/include)
  endif()
  set(${variable} ${folder} CACHE PATH "The folder that holds ${header}" FORCE)
endfunction()

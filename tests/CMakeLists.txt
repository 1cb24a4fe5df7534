pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka)
if(NOT LAYERFS_TESTS OR NOT CMOCKA_FOUND)
  return()
endif()

get_property(parts GLOBAL PROPERTY LAYERFS_PARTS)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_compile_options(-Wno-conversion -Wno-unused-parameter)

# Every test has a time limit. Exit status 77 means that it skipped something, which CI forbids.
function(layerfs_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 400 ENVIRONMENT
    "LAYERFS_BUILD=${PROJECT_BINARY_DIR};LAYERFS_SOURCE=${PROJECT_SOURCE_DIR};LAYERFS_SANITIZE=${LAYERFS_SANITIZE}")
  if(NOT "$ENV{CI}" STREQUAL "true")
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endfunction()

# fixtures/: C code that tests share.
file(GLOB fixtures CONFIGURE_DEPENDS fixtures/*.c)
add_library(test_fixtures STATIC ${fixtures})
target_link_libraries(test_fixtures PUBLIC ${parts} PkgConfig::CMOCKA)

# unit/: one cmocka program a file. tools/: one helper program a file, for other tests to run.
file(GLOB programs CONFIGURE_DEPENDS unit/*.c tools/*.c)
foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_fixtures)
  if(source MATCHES "/unit/[^/]*$")
    layerfs_test(unit/${name} ${name})
  endif()
endforeach()

# e2e/: one Python program a file, which drives the built programs as a user does.
file(GLOB scripts CONFIGURE_DEPENDS e2e/test_*.py)
foreach(script ${scripts})
  get_filename_component(name ${script} NAME_WE)
  layerfs_test(e2e/${name} python3 -B ${script})
endforeach()

# The longest start first, so that no core idles at the end.
set_tests_properties(e2e/test_qemu e2e/test_crash e2e/test_remote_lazy e2e/test_remote_qemu
  e2e/test_capture_pid e2e/test_walkthroughs e2e/test_machines e2e/test_learning e2e/test_races
  e2e/test_remote_encrypted e2e/test_remote_kept e2e/test_share PROPERTIES COST 100)

set_tests_properties(e2e/test_clones e2e/test_failover_vm e2e/test_stock_kvm PROPERTIES LABELS kvm)

# Folders with a build of their own.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list ${lists})
  get_filename_component(folder ${list} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

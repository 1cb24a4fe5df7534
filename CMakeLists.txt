cmake_minimum_required(VERSION 3.21)
project(layerfs VERSION 0.1.0 LANGUAGES C
  DESCRIPTION "Verified, layered VM memory snapshots")

option(LAYERFS_WERROR "Treat warnings as errors" OFF)
option(LAYERFS_IPSEC_MB "Hash several pages at once with libipsec-mb, if it is installed" ON)
option(LAYERFS_TESTS "Build the tests, if cmocka is installed" ON)
set(LAYERFS_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/compiler.cmake)
include(cmake/parts.cmake)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

# The build tree is laid out like an installed one, so the program finds its parts in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})

layerfs_library(layerfs layerfs)
layerfs_library(layerfs_admin layerfs-admin)
target_link_libraries(layerfs_admin PUBLIC layerfs)
set_target_properties(layerfs_admin PROPERTIES INSTALL_RPATH $ORIGIN)

# The date is that of $SOURCE_DATE_EPOCH, where a packager sets it.
string(TIMESTAMP manual_footer "%Y-%m-%d layerfs-${PROJECT_VERSION}" UTC)

enable_testing()
foreach(folder support verify layers layers/remote vmm-glue fs cli examples tests)
  add_subdirectory(${folder})
endforeach()
layerfs_share_private_symbols()

include(cmake/install.cmake)

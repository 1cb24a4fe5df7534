# Loaded into programs that are not ours: it needs libc alone, and no sanitizer's runtime.
file(GLOB glue CONFIGURE_DEPENDS ../compose/*.c)
set(support array error io proc text vmas)
list(TRANSFORM support REPLACE ".+" "${PROJECT_SOURCE_DIR}/support/\\0.c")

add_library(layerfs_shim MODULE map.c ram.c remap.c table.c wrappers.c ${glue} ${support})
set_target_properties(layerfs_shim PROPERTIES OUTPUT_NAME layerfs-preload
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/layerfs)
target_compile_options(layerfs_shim PRIVATE -fno-sanitize=all -ffunction-sections -fdata-sections)
target_link_options(layerfs_shim PRIVATE -fno-sanitize=all -Wl,--gc-sections,--as-needed,-z,defs)
target_link_libraries(layerfs_shim PRIVATE Threads::Threads)
install(TARGETS layerfs_shim DESTINATION ${CMAKE_INSTALL_LIBDIR}/layerfs)

# Where `layerfs run` looks, from its own folder: the prefix can change until the install.
file(RELATIVE_PATH libdir ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
target_compile_definitions(layerfs_glue INTERFACE
  SHIM_FOLDER="${libdir}/layerfs" SHIM_NAME="liblayerfs-preload.so")
add_dependencies(layerfs_glue layerfs_shim)

# What `cmake --install` adds to the program: the libraries, for pkg-config and for CMake, and dist/.
include(CMakePackageConfigHelpers)

# layerfs_install_template(TEMPLATE DESTINATION FILE|PROGRAM)
#
# Fills in TEMPLATE.in at install time, because `cmake --install --prefix` may move the prefix.
function(layerfs_install_template template destination type)
  get_filename_component(name ${template} NAME)
  string(CONFIGURE [[
    set(version "@PROJECT_VERSION@")
    set(description "@PROJECT_DESCRIPTION@")
    get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
    get_filename_component(bindir "@CMAKE_INSTALL_BINDIR@" ABSOLUTE BASE_DIR "${prefix}")
    get_filename_component(folder "@destination@" ABSOLUTE BASE_DIR "${prefix}")
    string(REPLACE " " "\\ " pc_prefix "${prefix}")
    set(pc_libdir "\${prefix}")
    set(pc_includedir "\${prefix}")
    cmake_path(APPEND pc_libdir "@CMAKE_INSTALL_LIBDIR@")
    cmake_path(APPEND pc_includedir "@CMAKE_INSTALL_INCLUDEDIR@")
    set(filled "@PROJECT_BINARY_DIR@/filled-@name@")
    configure_file("@PROJECT_SOURCE_DIR@/@template@.in" "${filled}" @ONLY)
    file(INSTALL "${filled}" DESTINATION "${folder}" TYPE @type@ RENAME "@name@")
    file(REMOVE "${filled}")
  ]] code @ONLY)
  install(CODE "${code}")
endfunction()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/layerfs)
install(TARGETS layerfs layerfs_admin EXPORT layerfs INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/layerfs TYPE INCLUDE)
install(EXPORT layerfs NAMESPACE layerfs:: FILE layerfsConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(layerfsConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/layerfsConfigVersion.cmake DESTINATION ${package_dir})
layerfs_install_template(dist/layerfs.pc ${CMAKE_INSTALL_LIBDIR}/pkgconfig FILE)
layerfs_install_template(dist/layerfs-admin.pc ${CMAKE_INSTALL_LIBDIR}/pkgconfig FILE)

set(LAYERFS_UNIT_DIR lib/systemd/system CACHE STRING "Where the systemd unit is installed")
layerfs_install_template(dist/layerfs.service ${LAYERFS_UNIT_DIR} FILE)
install(FILES dist/machine-scope.conf DESTINATION ${LAYERFS_UNIT_DIR}/machine-.scope.d
        RENAME layerfs.conf)
layerfs_install_template(dist/mount.fuse.layerfs ${CMAKE_INSTALL_SBINDIR} PROGRAM)

foreach(page liblayerfs.3 mount.fuse.layerfs.8)
  string(REGEX MATCH ".$" section ${page})
  configure_file(dist/${page}.in dist/${page} @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/dist/${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
endforeach()

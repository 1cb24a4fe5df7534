pkg_check_modules(FUSE REQUIRED IMPORTED_TARGET GLOBAL fuse3>=3.14)
layerfs_part(fs FOLDERS daemon tree cache disk USES layerfs_remote layerfs_layers PkgConfig::FUSE)

# Where the library looks for the program, from its own folder.
file(RELATIVE_PATH bindir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
set_property(SOURCE mount.c PROPERTY COMPILE_DEFINITIONS PROGRAM_FOLDER="${bindir}")

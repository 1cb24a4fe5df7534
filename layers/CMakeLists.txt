pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET GLOBAL libzstd)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)
layerfs_part(layers SHARED FOLDERS store read records write clone lazy/copy
  USES layerfs_verify layerfs_support PkgConfig::ZSTD PkgConfig::XXHASH)
set_property(SOURCE store_open.c PROPERTY COMPILE_DEFINITIONS
  LAYERFS_VERSION="${PROJECT_VERSION}")

pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
layerfs_part(capture USES layerfs_remap layerfs_glue layerfs_layers PkgConfig::JANSSON)

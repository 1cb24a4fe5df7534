pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
layerfs_part(restore USES layerfs_capture layerfs_layers PkgConfig::JANSSON)

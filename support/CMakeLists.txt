pkg_check_modules(MOUNT REQUIRED IMPORTED_TARGET GLOBAL mount)
layerfs_part(support SHARED USES Threads::Threads PkgConfig::MOUNT)

# From 7.87 libcurl signs S3 requests with the payload hash that it is given.
pkg_check_modules(REMOTE REQUIRED IMPORTED_TARGET libcurl>=7.87 jansson libcrypto)
layerfs_part(remote FOLDERS http backends ../lazy USES layerfs_layers PkgConfig::REMOTE)

# From 7.87 libcurl signs S3 requests with the payload hash that it is given. It is not linked:
# http/libcurl.c loads it.
pkg_check_modules(CURL REQUIRED libcurl>=7.87)
pkg_check_modules(REMOTE REQUIRED IMPORTED_TARGET jansson libcrypto)

include_directories(SYSTEM ${CURL_INCLUDE_DIRS})
layerfs_part(remote FOLDERS http backends ../lazy
  USES layerfs_layers PkgConfig::REMOTE ${CMAKE_DL_LIBS})

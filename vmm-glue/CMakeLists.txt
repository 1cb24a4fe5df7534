layerfs_part(glue SHARED FOLDERS compose process memory USES layerfs_layers)

add_subdirectory(kvm)
add_subdirectory(remap)
add_subdirectory(capture)
add_subdirectory(restore)
add_subdirectory(mounts)
add_subdirectory(shim)

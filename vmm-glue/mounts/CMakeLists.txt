layerfs_part(mounts USES layerfs_glue layerfs_layers)

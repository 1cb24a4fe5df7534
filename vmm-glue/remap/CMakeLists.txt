layerfs_part(remap USES layerfs_glue)

/* The files behind a VMM's drive, found among its descriptors and copied as one raw image. */
#pragma once

#include <sys/stat.h>

#include "vmm-glue/capture/driver.h"

/* Of the drive's top file. */
int disk_image_stat(pid_t pid, const struct vmm_disk *disk, struct stat *st,
		    struct layerfs_error *err);
/* Into the empty file @copy, which gets holes for zeros. The guest must be paused. */
int disk_image_copy(pid_t pid, const struct vmm_disk *disk, int copy, struct layerfs_error *err);

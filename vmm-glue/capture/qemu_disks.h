/* What QEMU says of its drives. */
#pragma once

#include "vmm-glue/capture/disk_list.h"
#include "vmm-glue/capture/qmp.h"

int qemu_list_disks(struct qmp *qmp, disk_list *disks, struct layerfs_error *err);

/* Where Firecracker has a guest's RAM. Its API tells only how much there is. */
#pragma once

#include "vmm-glue/capture/guest_ram.h"

/* @hotplug_bytes is the size of its virtio-mem device, or 0. It fails rather than guess. */
int firecracker_find_ram(pid_t pid, uint64_t bytes, uint64_t hotplug_bytes, region_list *ram,
			 struct layerfs_error *err);

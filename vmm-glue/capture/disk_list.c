#include "vmm-glue/capture/disk_list.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct vmm_disk *disk_list_add(disk_list *disks, const char *id)
{
	char *copy = array_reserve(disks, 1) == 0 ? strdup(id) : NULL;

	if (!copy)
		return NULL;
	disks->items[disks->count] = (struct vmm_disk){ .id = copy };
	return &disks->items[disks->count++];
}

int disk_add_image(struct vmm_disk *disk, const char *path, bool is_qcow2)
{
	char *copy = disk && array_reserve(&disk->images, 1) == 0 ? strdup(path) : NULL;

	if (!copy)
		return -ENOMEM;
	disk->images.items[disk->images.count++] = (struct disk_image){ copy, is_qcow2 };
	return 0;
}

void disk_list_free(disk_list *disks)
{
	for (size_t i = 0; i < disks->count; i++) {
		struct vmm_disk *disk = &disks->items[i];

		for (size_t n = 0; n < disk->images.count; n++)
			free(disk->images.items[n].path);
		free(disk->images.items);
		free(disk->id);
	}
	free(disks->items);
}

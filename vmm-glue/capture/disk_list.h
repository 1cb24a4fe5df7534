/* The disks that a guest can write to, as its VMM tells them. */
#pragma once

#include <stdbool.h>

#include "support/array.h"

struct disk_image {
	char *path; /* as the VMM names it */
	bool is_qcow2;
};

struct vmm_disk {
	char *id;			 /* the VMM's name for the drive */
	ARRAY(struct disk_image) images; /* the one that is written, then its backing files */
	const char *obstacle;		 /* why it cannot be captured; else NULL */
};

typedef ARRAY(struct vmm_disk) disk_list;

/* NULL without memory. */
struct vmm_disk *disk_list_add(disk_list *disks, const char *id);
/* Returns 0 or -ENOMEM. @disk may be NULL. */
int disk_add_image(struct vmm_disk *disk, const char *path, bool is_qcow2);
void disk_list_free(disk_list *disks);

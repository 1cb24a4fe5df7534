/* What is captured: where a guest's memory lies in a process, and which snapshot it came from. */
#pragma once

#include "vmm-glue/capture/mounts.h"
#include "vmm-glue/capture/parent.h"
#include "vmm-glue/process/changes.h"

/* Pages of the file, side by side in the process. */
struct region {
	uint64_t address;
	uint64_t page, count;
};

typedef ARRAY(struct region) region_list;

/*
 * Set the first fields of a zeroed one, then call guest_ram_find() and guest_ram_open(). Release it
 * with guest_ram_free(), also after a failure.
 */
struct guest_ram {
	pid_t pid;
	region_list given; /* may be empty; if not, it chooses among files, and says where one is */
	bool is_reported;  /* the VMM has given all of its RAM, whatever backs that */

	struct known_mounts mounts;
	range_list ranges;		 /* all of one file; empty for RAM that no mount serves */
	const struct known_mount *mount; /* of that file; NULL if none is known */

	struct parent parent;
	uint64_t length;     /* of the file to be made */
	region_list regions; /* ascending in the file, and apart */
};

/* Finds the one snapshot's file that is mapped. @store, or NULL, is a store that may serve it. */
int guest_ram_find(struct guest_ram *ram, const char *store, struct layerfs_error *err);
/* Opens that file's snapshot in @store, which must outlive @ram, and sets the regions. */
int guest_ram_open(struct guest_ram *ram, struct layerfs_store *store, struct layerfs_error *err);
/* Sets the regions anew. It fails rather than guess where a part of the file is. */
int guest_ram_locate(struct guest_ram *ram, struct layerfs_error *err);
void guest_ram_free(struct guest_ram *ram);

/* NULL for RAM that no mount serves. */
static inline const struct snapshot_file *guest_ram_parent(const struct guest_ram *ram)
{
	return ram->parent.snapshot ? &ram->parent.file : NULL;
}

static inline const char *guest_ram_file_name(const struct guest_ram *ram)
{
	return ram->parent.snapshot ? ram->parent.file.name : LAYERFS_MEMORY_FILE;
}

/* Those of the file that lie in no region. */
uint64_t guest_ram_missing_pages(const struct guest_ram *ram);
/* Adds the pages that may differ from the parent's, or from zeros. No run spans two regions. */
int guest_ram_changes(const struct guest_ram *ram, const page_set *except, run_list *runs,
		      struct layerfs_error *err);

/* As far as that can be known. */
page_set guest_ram_touched(const struct guest_ram *ram);

static inline uint64_t region_end(const struct region *region)
{
	return region->address + region->count * PAGE_BYTES;
}

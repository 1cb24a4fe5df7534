#include "vmm-glue/capture/firecracker_ram.h"

#include <sys/mman.h>

#include "support/error.h"
#include "vmm-glue/process/pages.h"

/* Guest addresses skip the devices' windows. Each part is a mapping, and the file has no gaps. */
#ifdef __x86_64__
static const uint64_t largest_parts[] = { 3 * GIB, 252 * GIB, UINT64_MAX };
#else
static const uint64_t largest_parts[] = { 254 * GIB, UINT64_MAX };
#endif

/* What Firecracker writes into the first part of an x86 guest, where no kernel reuses it. */
#define ACPI_ROOT_PAGE 0xe0
#define ACPI_ROOT_MARK "RSD PTR "

static int lay_out(uint64_t bytes, uint64_t hotplug_bytes, region_list *ram)
{
	const uint64_t pages = pages_in(bytes);
	uint64_t page = 0;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(largest_parts) && page < pages; i++) {
		const uint64_t count = MIN(pages - page, largest_parts[i] / PAGE_BYTES);

		ret = array_push(ram, (struct region){ 0, page, count });
		page += count;
	}
	if (ret == 0 && hotplug_bytes > 0)
		ret = array_push(ram, (struct region){ 0, pages, pages_in(hotplug_bytes) });
	return ret;
}

/* Sets *@address, or spoils it if it has another value already. */
static void propose(uint64_t *address, uint64_t candidate)
{
	*address = *address == 0 || *address == candidate ? candidate : UINT64_MAX;
}

/* Any page that a balloon has left of a part tells where all of that part is. */
static void place_restored(const range_list *ranges, region_list *ram)
{
	for (struct region *part = ram->items; part < ram->items + ram->count; part++) {
		const uint64_t offset = part->page * PAGE_BYTES;

		for (size_t i = 0; i < ranges->count; i++) {
			const struct mapped_range *range = &ranges->items[i];

			if (range->offset < offset + part->count * PAGE_BYTES &&
			    offset < range->offset + (range->end - range->start))
				propose(&part->address, range->start - range->offset + offset);
		}
	}
}

struct search {
	pid_t pid;
	region_list *ram;
};

static bool is_first_part(pid_t pid, uint64_t address)
{
	const struct source_run root = { ACPI_ROOT_PAGE, 1, false };
	uint8_t page[PAGE_BYTES];

	return process_read(pid, address, &root, 1, page, NULL) == 0 &&
	       memcmp(page, ACPI_ROOT_MARK, strlen(ACPI_ROOT_MARK)) == 0;
}

/*
 * Unlike all else of Firecracker's, RAM is mapped without a reserve, so the kernel joins it with no
 * neighbour but more RAM. Two parts may come in either order, and may have the same size.
 */
static int place_by_size(void *context, const struct vma *vma, struct layerfs_error *err)
{
	const struct search *search = context;
	struct region *low = search->ram->items, *high = search->ram->count > 1 ? low + 1 : NULL;
	const uint64_t pages = (vma->end - vma->start) / PAGE_BYTES;

	(void)err;
	if (vma->shared || vma->prot != (PROT_READ | PROT_WRITE))
		return 0;
	if (pages == low->count && (!high || is_first_part(search->pid, vma->start))) {
		propose(&low->address, vma->start);
	} else if (high && pages == high->count) {
		propose(&high->address, vma->start);
	} else if (high && pages == low->count + high->count) {
		if (is_first_part(search->pid, vma->start)) {
			propose(&low->address, vma->start);
			propose(&high->address, vma->start + low->count * PAGE_BYTES);
		}
		if (is_first_part(search->pid, vma->start + high->count * PAGE_BYTES)) {
			propose(&low->address, vma->start + high->count * PAGE_BYTES);
			propose(&high->address, vma->start);
		}
	}
	return 0;
}

int firecracker_find_ram(pid_t pid, uint64_t bytes, uint64_t hotplug_bytes, region_list *ram,
			 struct layerfs_error *err)
{
	CLEANUP(mounts_free) struct known_mounts mounts = { 0 };
	CLEANUP(range_list_free) range_list ranges = { 0 };
	struct search search = { pid, ram };
	int ret = lay_out(bytes, hotplug_bytes, ram) < 0 ? error_no_memory(err)
							 : mounts_find(pid, NULL, &mounts, err);

	if (ret == 0)
		ret = ranges_find_on(pid, mounts.devices.items, mounts.devices.count, &ranges, err);
	if (ret == 0 && ranges.count > 0)
		place_restored(&ranges, ram);
	else if (ret == 0)
		ret = process_each_vma(pid, 0, UINT64_MAX, place_by_size, &search, err);
	for (size_t i = 0; ret == 0 && i < ram->count; i++)
		if (ram->items[i].address == 0 || ram->items[i].address == UINT64_MAX)
			return error_set(
				err, -ENOTSUP,
				"cannot tell where Firecracker (pid %d) has %s of its guest's "
				"RAM; have it write a full snapshot, and import that",
				pid, size_text(ram->items[i].count * PAGE_BYTES).text);
	return ret;
}

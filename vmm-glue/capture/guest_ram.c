#include "vmm-glue/capture/guest_ram.h"

#include <inttypes.h>

#include "layers/store/manifest.h"
#include "support/error.h"
#include "vmm-glue/process/pages.h"
#include "vmm-glue/process/populated.h"

#define LISTED_RANGES 4

static bool overlaps_any(const struct mapped_range *range, const void *context)
{
	const region_list *regions = context;

	for (size_t i = 0; i < regions->count; i++)
		if (range->start < region_end(&regions->items[i]) &&
		    regions->items[i].address < range->end)
			return true;
	return false;
}

static void keep_ranges(range_list *ranges,
			bool (*keeps)(const struct mapped_range *, const void *),
			const void *context)
{
	size_t kept = 0;

	for (size_t i = 0; i < ranges->count; i++) {
		if (keeps(&ranges->items[i], context))
			ranges->items[kept++] = ranges->items[i];
		else
			free(ranges->items[i].path);
	}
	ranges->count = kept;
}

/* The process's ranges that reach into the regions that were given, or all if none were. */
static int find_ranges(const struct guest_ram *ram, range_list *ranges, struct layerfs_error *err)
{
	const device_list *devices = &ram->mounts.devices;
	int ret = ranges_find_on(ram->pid, devices->items, devices->count, ranges, err);

	if (ram->given.count > 0)
		keep_ranges(ranges, overlaps_any, &ram->given);
	if (ret == -ENOENT || ret == -ESRCH)
		return error_set(err, -ESRCH, "there is no process %d", ram->pid);
	return ret;
}

static bool is_memory(const struct mapped_range *range, const void *unused)
{
	const char *folder = path_find_id(range->path, SNAPSHOTS_FOLDER, &(struct layerfs_id){ 0 });

	(void)unused;
	return folder &&
	       strcmp(folder + strlen(SNAPSHOTS_FOLDER) + ID_HEX_DIGITS, "/" MEMORY_FILE) == 0;
}

/* Beside a snapshot's memory, a VMM may map its other files, as QEMU does an initramfs. */
static void prefer_memory(range_list *ranges)
{
	bool has_memory = false;

	for (size_t i = 0; i < ranges->count; i++) {
		if (!id_equal(&ranges->items[i].id, &ranges->items[0].id))
			return;
		has_memory |= is_memory(&ranges->items[i], NULL);
	}
	if (has_memory)
		keep_ranges(ranges, is_memory, NULL);
}

/* Two snapshots with equal stacks are one inode, and either will do as the parent. */
static bool is_same_file(const struct mapped_range *range, const void *context)
{
	const struct mapped_range *other = context;

	return range->device == other->device && range->inode == other->inode;
}

struct region_options {
	char text[sizeof((struct layerfs_error){ 0 }.message)];
};

static struct region_options list_options(const range_list *ranges, const char *separator)
{
	struct region_options list = { "" };

	for (size_t i = 0; i < MIN(ranges->count, LISTED_RANGES + 1); i++) {
		const struct mapped_range *range = &ranges->items[i];
		const size_t used = strlen(list.text);

		if (i == LISTED_RANGES)
			snprintf(list.text + used, sizeof(list.text) - used, ", and so on");
		else
			snprintf(list.text + used, sizeof(list.text) - used,
				 "%s--region 0x%" PRIx64 ":%" PRIu64 ":%" PRIu64 " for %s",
				 i ? separator : "", range->start, range->offset,
				 range->end - range->start, range->path);
	}
	return list;
}

static int ask_to_choose(pid_t pid, const char *what, const range_list *ranges,
			 struct layerfs_error *err)
{
	return error_set(err, -ENOTUNIQ, "process %d maps %s; choose with %s", pid, what,
			 list_options(ranges, ", or ").text);
}

static int refuse_no_file(const struct guest_ram *ram, struct layerfs_error *err)
{
	return error_set(err, -ENOENT,
			 "process %d maps no snapshot's file privately%s; give the VMM's own "
			 "process, restored from below a mount's tags/ or snapshots/, or make a "
			 "first snapshot with import, or capture --qmp or --firecracker",
			 ram->pid, ram->given.count ? " in that region" : "");
}

int guest_ram_find(struct guest_ram *ram, const char *store, struct layerfs_error *err)
{
	range_list *ranges = &ram->ranges;
	int ret = mounts_find(ram->pid, store, &ram->mounts, err);

	if (ret == 0)
		ret = find_ranges(ram, ranges, err);
	if (ret < 0)
		return ret;
	if (ranges->count == 0)
		return ram->is_reported ? 0 : refuse_no_file(ram, err);
	if (ram->given.count == 0)
		prefer_memory(ranges);
	for (size_t i = 1; i < ranges->count; i++)
		if (!is_same_file(&ranges->items[i], &ranges->items[0]))
			return ask_to_choose(ram->pid, "several snapshots' files", ranges, err);
	ram->mount = mounts_lookup(&ram->mounts, ranges->items[0].device);
	return 0;
}

/* A mapping may reach past the end of its file. */
static int add_region(struct guest_ram *ram, struct region region, struct layerfs_error *err)
{
	const uint64_t pages = pages_in(ram->length);

	if (region.page >= pages)
		return 0;
	region.count = MIN(region.count, pages - region.page);
	return array_push(&ram->regions, region) < 0 ? error_no_memory(err) : 0;
}

static int compare_regions(const void *a, const void *b)
{
	const struct region *left = a, *right = b;

	return (left->page > right->page) - (left->page < right->page);
}

/* False if two of them hold the same page. */
static bool sort_regions(region_list *regions)
{
	if (regions->count > 1)
		qsort(regions->items, regions->count, sizeof(*regions->items), compare_regions);
	for (size_t i = 1; i < regions->count; i++)
		if (regions->items[i].page <
		    regions->items[i - 1].page + regions->items[i - 1].count)
			return false;
	return true;
}

static int take_given_regions(struct guest_ram *ram, struct layerfs_error *err)
{
	const region_list *given = &ram->given;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < given->count; i++)
		ret = add_region(ram, given->items[i], err);
	if (ret == 0 && (ram->regions.count < given->count || !sort_regions(&ram->regions)))
		return error_set(err, -EINVAL,
				 "the regions must begin within %s, and not overlap there",
				 ram->ranges.items[0].path);
	return ret;
}

uint64_t guest_ram_missing_pages(const struct guest_ram *ram)
{
	uint64_t missing = pages_in(ram->length);

	for (size_t i = 0; i < ram->regions.count; i++)
		missing -= ram->regions.items[i].count;
	return missing;
}

/*
 * A balloon over the end of a flat mapping, or over all of any mapping, leaves no trace there. It
 * cannot be told from the anonymous neighbour of a process that maps only part of the file.
 */
static int ask_where(const struct guest_ram *ram, const range_list *ranges,
		     struct layerfs_error *err)
{
	const struct mapped_range *first = &ranges->items[0];
	char whole[128] = "";

	if (ranges->count == 1 && first->offset <= first->start)
		snprintf(whole, sizeof(whole),
			 "--region 0x%" PRIx64 ":0:%" PRIu64 " if that is one piece, or ",
			 first->start - first->offset, pages_in(ram->length) * PAGE_BYTES);
	return error_set(
		err, -ENOTUNIQ,
		"cannot tell where process %d has %s of its %s, which a balloon may cover; "
		"say where all of the guest's RAM is: %s%s if there is no balloon",
		ram->pid, size_text(guest_ram_missing_pages(ram) * PAGE_BYTES).text,
		ram->parent.file.name, whole, list_options(ranges, " and ").text);
}

static int take_mapped_regions(struct guest_ram *ram, const range_list *ranges,
			       struct layerfs_error *err)
{
	for (size_t i = 0; i < ranges->count; i++) {
		const struct mapped_range *range = &ranges->items[i];
		const struct region region = { range->start, range->offset / PAGE_BYTES,
					       pages_in(range->end - range->start) };
		int ret = add_region(ram, region, err);

		if (ret < 0)
			return ret;
	}
	if (!sort_regions(&ram->regions))
		return ask_to_choose(ram->pid, "the same pages more than once", ranges, err);
	return guest_ram_missing_pages(ram) == 0 ? 0 : ask_where(ram, ranges, err);
}

/* A VMM may have mapped its RAM from the middle of a file. */
static int take_reported_region(struct guest_ram *ram, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < ram->given.count; i++) {
		struct region region = ram->given.items[i];

		for (size_t n = 0; n < ram->ranges.count; n++) {
			const struct mapped_range *range = &ram->ranges.items[n];

			if (range->start < region_end(&region) && region.address < range->end)
				region.page = (range->offset + region.address - range->start) /
					      PAGE_BYTES;
		}
		ret = add_region(ram, region, err);
	}
	return ret;
}

int guest_ram_locate(struct guest_ram *ram, struct layerfs_error *err)
{
	CLEANUP(range_list_free) range_list ranges = { 0 };
	int ret;

	ram->regions.count = 0;
	if (ram->is_reported)
		return take_reported_region(ram, err);
	ret = find_ranges(ram, &ranges, err);
	if (ret < 0)
		return ret;
	keep_ranges(&ranges, is_same_file, &ram->ranges.items[0]);
	if (ranges.count == 0)
		return refuse_no_file(ram, err);
	return ram->given.count ? take_given_regions(ram, err)
				: take_mapped_regions(ram, &ranges, err);
}

static int explain_no_parent(const struct guest_ram *ram, const struct layerfs_store *store,
			     struct layerfs_error *err)
{
	const char *path = ram->ranges.items[0].path;

	if (ram->mount && strcmp(ram->mount->store, store->path) == 0)
		return error_set(err, -ENOENT,
				 "process %d maps %s, which names no snapshot that can be opened; "
				 "restore the guest from a file below tags/ or snapshots/",
				 ram->pid, path);
	return error_set(err, -ENOENT, "store %s lacks the parent, %s; use %s", store->path, path,
			 ram->mount ? ram->mount->store : "the store that it came from");
}

int guest_ram_open(struct guest_ram *ram, struct layerfs_store *store, struct layerfs_error *err)
{
	for (size_t i = 0; i < ram->given.count; i++)
		ram->length += ram->given.items[i].count * PAGE_BYTES;
	if (ram->ranges.count > 0) {
		int ret = parent_open(store, ram->pid, &ram->ranges.items[0], &ram->parent, err);

		if (ret < 0)
			return ret == -ENOENT ? explain_no_parent(ram, store, err) : ret;
		ram->length = ram->parent.file.length;
		ram->parent.file.mount = ram->mount ? ram->mount->path : NULL;
	}
	return guest_ram_locate(ram, err);
}

void guest_ram_free(struct guest_ram *ram)
{
	free(ram->given.items);
	mounts_free(&ram->mounts);
	range_list_free(&ram->ranges);
	parent_close(&ram->parent);
	free(ram->regions.items);
}

static int find_in_region(const struct guest_ram *ram, const struct region *region,
			  const page_set *except, run_list *runs, struct layerfs_error *err)
{
	const struct mapped_pages target = { .pid = ram->pid,
					     .address = region->address,
					     .page = region->page,
					     .count = region->count,
					     .plan = &ram->parent.plan,
					     .file = guest_ram_parent(ram) };
	CLEANUP(changes_free) struct changes changes = { 0 };
	CLEANUP(array_freep) run_list found = { 0 };
	int ret = target.file ? changes_find(&target, &changes, err)
			      : process_populated_pages(
					ram->pid, region->address,
					(struct page_range){ region->page, region->count },
					&changes.written, err);

	if (ret < 0)
		return ret;
	if (page_set_subtract(&changes.written, except) < 0 ||
	    changes_to_runs(&changes, &found) < 0 || array_reserve(runs, found.count) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < found.count; i++)
		runs->items[runs->count++] = found.items[i];
	return 0;
}

int guest_ram_changes(const struct guest_ram *ram, const page_set *except, run_list *runs,
		      struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < ram->regions.count; i++)
		ret = find_in_region(ram, &ram->regions.items[i], except, runs, err);
	return ret;
}

page_set guest_ram_touched(const struct guest_ram *ram)
{
	page_set pages = { 0 };

	for (size_t i = 0; i < ram->regions.count; i++)
		process_touched_pages(ram->pid, ram->regions.items[i].address,
				      ram->regions.items[i].page, ram->regions.items[i].count,
				      &pages);
	return pages;
}

#include "vmm-glue/capture/subject.h"

#include <inttypes.h>

#include "layers/store/manifest.h"
#include "support/error.h"
#include "vmm-glue/capture/first_scan.h"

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
static int find_ranges(const struct subject *subject, range_list *ranges, struct layerfs_error *err)
{
	const device_list *devices = &subject->mounts.devices;
	int ret = ranges_find_on(subject->pid, devices->items, devices->count, ranges, err);

	if (subject->given.count > 0)
		keep_ranges(ranges, overlaps_any, &subject->given);
	if (ret == -ENOENT || ret == -ESRCH)
		return error_set(err, -ESRCH, "there is no process %d", subject->pid);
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

static int refuse_no_file(const struct subject *subject, struct layerfs_error *err)
{
	return error_set(err, -ENOENT,
			 "process %d maps no snapshot's file privately%s; give the VMM's own "
			 "process, restored from below a mount's tags/ or snapshots/, or make a "
			 "first snapshot with import or capture --qmp",
			 subject->pid, subject->given.count ? " in that region" : "");
}

int subject_find(struct subject *subject, const char *store, struct layerfs_error *err)
{
	const struct region ram = { subject->ram_address, 0, pages_in(subject->ram_length) };
	range_list *ranges = &subject->ranges;
	int ret = mounts_find(subject->pid, store, &subject->mounts, err);

	if (ret == 0 && ram.count > 0 && array_push(&subject->given, ram) < 0)
		return error_no_memory(err);
	if (ret == 0)
		ret = find_ranges(subject, ranges, err);
	if (ret < 0)
		return ret;
	if (ranges->count == 0)
		return ram.count > 0 ? 0 : refuse_no_file(subject, err);
	if (subject->given.count == 0)
		prefer_memory(ranges);
	for (size_t i = 1; i < ranges->count; i++)
		if (!is_same_file(&ranges->items[i], &ranges->items[0]))
			return ask_to_choose(subject->pid, "several snapshots' files", ranges, err);
	subject->mount = mounts_lookup(&subject->mounts, ranges->items[0].device);
	return 0;
}

/* A mapping may reach past the end of its file. */
static int add_region(struct subject *subject, struct region region, struct layerfs_error *err)
{
	const uint64_t pages = pages_in(subject->length);

	if (region.page >= pages)
		return 0;
	region.count = MIN(region.count, pages - region.page);
	return array_push(&subject->regions, region) < 0 ? error_no_memory(err) : 0;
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

static int take_given_regions(struct subject *subject, struct layerfs_error *err)
{
	const region_list *given = &subject->given;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < given->count; i++)
		ret = add_region(subject, given->items[i], err);
	if (ret == 0 && (subject->regions.count < given->count || !sort_regions(&subject->regions)))
		return error_set(err, -EINVAL,
				 "the regions must begin within %s, and not overlap there",
				 subject->ranges.items[0].path);
	return ret;
}

uint64_t subject_missing_pages(const struct subject *subject)
{
	uint64_t missing = pages_in(subject->length);

	for (size_t i = 0; i < subject->regions.count; i++)
		missing -= subject->regions.items[i].count;
	return missing;
}

/*
 * A balloon over the end of a flat mapping, or over all of any mapping, leaves no trace there. It
 * cannot be told from the anonymous neighbour of a process that maps only part of the file.
 */
static int ask_where(const struct subject *subject, const range_list *ranges,
		     struct layerfs_error *err)
{
	const struct mapped_range *first = &ranges->items[0];
	char whole[128] = "";

	if (ranges->count == 1 && first->offset <= first->start)
		snprintf(whole, sizeof(whole),
			 "--region 0x%" PRIx64 ":0:%" PRIu64 " if that is one piece, or ",
			 first->start - first->offset, pages_in(subject->length) * PAGE_BYTES);
	return error_set(
		err, -ENOTUNIQ,
		"cannot tell where process %d has %s of its %s, which a balloon may cover; "
		"say where all of the guest's RAM is: %s%s if there is no balloon",
		subject->pid, size_text(subject_missing_pages(subject) * PAGE_BYTES).text,
		subject->parent.file.name, whole, list_options(ranges, " and ").text);
}

static int take_mapped_regions(struct subject *subject, const range_list *ranges,
			       struct layerfs_error *err)
{
	for (size_t i = 0; i < ranges->count; i++) {
		const struct mapped_range *range = &ranges->items[i];
		const struct region region = { range->start, range->offset / PAGE_BYTES,
					       pages_in(range->end - range->start) };
		int ret = add_region(subject, region, err);

		if (ret < 0)
			return ret;
	}
	if (!sort_regions(&subject->regions))
		return ask_to_choose(subject->pid, "the same pages more than once", ranges, err);
	return subject_missing_pages(subject) == 0 ? 0 : ask_where(subject, ranges, err);
}

static int take_ram(struct subject *subject, struct layerfs_error *err)
{
	const struct mapped_range *range = subject->ranges.items;
	struct region region = subject->given.items[0];

	if (subject->ranges.count > 0)
		region.page = (range->offset + region.address - range->start) / PAGE_BYTES;
	return add_region(subject, region, err);
}

int subject_locate(struct subject *subject, struct layerfs_error *err)
{
	CLEANUP(range_list_free) range_list ranges = { 0 };
	int ret;

	subject->regions.count = 0;
	if (subject->ram_length > 0)
		return take_ram(subject, err);
	ret = find_ranges(subject, &ranges, err);
	if (ret < 0)
		return ret;
	keep_ranges(&ranges, is_same_file, &subject->ranges.items[0]);
	if (ranges.count == 0)
		return refuse_no_file(subject, err);
	return subject->given.count ? take_given_regions(subject, err)
				    : take_mapped_regions(subject, &ranges, err);
}

static int explain_no_parent(const struct subject *subject, const struct layerfs_store *store,
			     struct layerfs_error *err)
{
	const char *path = subject->ranges.items[0].path;

	if (subject->mount && strcmp(subject->mount->store, store->path) == 0)
		return error_set(err, -ENOENT,
				 "process %d maps %s, which names no snapshot that can be opened; "
				 "restore the guest from a file below tags/ or snapshots/",
				 subject->pid, path);
	return error_set(err, -ENOENT, "store %s lacks the parent, %s; use %s", store->path, path,
			 subject->mount ? subject->mount->store : "the store that it came from");
}

int subject_open(struct subject *subject, struct layerfs_store *store, struct layerfs_error *err)
{
	subject->length = subject->ram_length;
	if (subject->ranges.count > 0) {
		int ret = parent_open(store, subject->pid, &subject->ranges.items[0],
				      &subject->parent, err);

		if (ret < 0)
			return ret == -ENOENT ? explain_no_parent(subject, store, err) : ret;
		subject->length = subject->parent.file.length;
		subject->parent.file.mount = subject->mount ? subject->mount->path : NULL;
	}
	return subject_locate(subject, err);
}

void subject_free(struct subject *subject)
{
	free(subject->given.items);
	mounts_free(&subject->mounts);
	range_list_free(&subject->ranges);
	parent_close(&subject->parent);
	free(subject->regions.items);
}

static int scan_region(const struct subject *subject, const struct region *region, run_list *runs,
		       struct layerfs_error *err)
{
	const struct scan_target target = { .pid = subject->pid,
					    .address = region->address,
					    .page = region->page,
					    .count = region->count,
					    .plan = &subject->parent.plan,
					    .file = subject_parent(subject) };
	CLEANUP(changes_free) struct changes changes = { 0 };
	CLEANUP(array_freep) run_list found = { 0 };
	int ret = target.file ? changes_scan(&target, &changes, err)
			      : first_scan(subject->pid, region, &changes.written, err);

	if (ret < 0)
		return ret;
	if (changes_to_runs(&changes, &found) < 0 || array_reserve(runs, found.count) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < found.count; i++)
		runs->items[runs->count++] = found.items[i];
	return 0;
}

int subject_scan(const struct subject *subject, run_list *runs, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < subject->regions.count; i++)
		ret = scan_region(subject, &subject->regions.items[i], runs, err);
	return ret;
}

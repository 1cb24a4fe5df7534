#include "vmm-glue/process/ranges.h"

#include <sys/mman.h>

#include "support/error.h"
#include "support/mount_table.h"
#include "support/vmas.h"
#include "vmm-glue/compose/anchor.h"
#include "vmm-glue/compose/snapshot_file.h"

struct finder {
	range_list *ranges;
	const dev_t *devices;
	size_t device_count;
	/* The anchor that is being read, and where its next page must be. */
	uint64_t fields[ANCHOR_OFFSET + 1];
	uint64_t last_field, next_address;
};

/* Mappings of one file at one distance are parts of one range. */
static bool same_placement(const struct mapped_range *a, const struct mapped_range *b)
{
	return a->device == b->device && a->inode == b->inode && id_equal(&a->id, &b->id) &&
	       a->start - a->offset == b->start - b->offset;
}

static int add_range(range_list *ranges, struct mapped_range range, const char *path)
{
	for (size_t i = ranges->count; i-- > 0;) {
		struct mapped_range *known = &ranges->items[i];

		if (same_placement(known, &range)) {
			known->start = MIN(known->start, range.start);
			known->offset = MIN(known->offset, range.offset);
			known->end = MAX(known->end, range.end);
			known->composed |= range.composed;
			return 0;
		}
	}
	range.path = strdup(path);
	if (range.path && array_push(ranges, range) == 0)
		return 0;
	free(range.path);
	return -ENOMEM;
}

/* Returns true once @vma completes an anchor, which then describes @range. */
static bool read_anchor(struct finder *finder, const struct vma *vma, struct mapped_range *range)
{
	uint64_t field = vma->offset >> ANCHOR_SHIFT;
	bool follows = field == finder->last_field + 1 && vma->start == finder->next_address;

	if (vma->prot != PROT_NONE || field > ANCHOR_OFFSET ||
	    (field != ANCHOR_START && !follows)) {
		finder->last_field = 0;
		return false;
	}
	finder->fields[field] = vma->offset & ANCHOR_VALUE_MASK;
	finder->last_field = field;
	finder->next_address = vma->end;
	if (field != ANCHOR_OFFSET)
		return false;

	range->start = finder->fields[ANCHOR_START];
	range->end = finder->fields[ANCHOR_END];
	range->offset = finder->fields[ANCHOR_OFFSET];
	range->composed = true;
	return range->start < range->end;
}

/* A jail spells the path in its own way. Only the pieces of a composed range name a layer. */
static bool is_jailed_file(const struct finder *finder, const struct vma *vma)
{
	for (size_t i = 0; i < finder->device_count; i++)
		if (finder->devices[i] == vma->device)
			return !path_find_id(vma->path, "/layers/", &(struct layerfs_id){ 0 });
	return false;
}

static int note_vma(void *context, const struct vma *vma, struct layerfs_error *err)
{
	struct finder *finder = context;
	struct mapped_range range = { .device = vma->device,
				      .inode = vma->inode,
				      .start = vma->start,
				      .end = vma->end,
				      .offset = vma->offset };

	if (vma->shared || !vma->inode)
		return 0;
	if (!path_find_id(vma->path, SNAPSHOTS_FOLDER, &range.id) && !is_jailed_file(finder, vma))
		return 0;
	if (vma->offset > ANCHOR_VALUE_MASK && !read_anchor(finder, vma, &range))
		return 0;
	return add_range(finder->ranges, range, vma->path) < 0 ? error_no_memory(err) : 0;
}

static int by_address(const void *left, const void *right)
{
	const struct mapped_range *a = left, *b = right;

	if (a->start != b->start)
		return a->start < b->start ? -1 : 1;
	return b->composed - a->composed;
}

/* A trimmed memory may keep pieces of an older snapshot's flat file, at the same distance. */
static void drop_leftovers(range_list *ranges)
{
	size_t kept = 0;

	for (size_t i = 0; i < ranges->count; i++) {
		const struct mapped_range *outer = kept ? &ranges->items[kept - 1] : NULL;
		struct mapped_range *range = &ranges->items[i];

		if (outer && outer->composed && !range->composed && range->end <= outer->end &&
		    range->start - range->offset == outer->start - outer->offset)
			free(range->path);
		else
			ranges->items[kept++] = *range;
	}
	ranges->count = kept;
}

int ranges_find_on(pid_t pid, const dev_t *devices, size_t count, range_list *ranges,
		   struct layerfs_error *err)
{
	struct finder finder = { .ranges = ranges, .devices = devices, .device_count = count };
	int ret = process_each_vma(pid, 0, UINT64_MAX, note_vma, &finder, err);

	if (ret < 0 || ranges->count == 0)
		return ret;
	qsort(ranges->items, ranges->count, sizeof(*ranges->items), by_address);
	drop_leftovers(ranges);
	return 0;
}

int ranges_find(pid_t pid, range_list *ranges, struct layerfs_error *err)
{
	CLEANUP(array_freep) ARRAY(dev_t) devices = { 0 };
	CLEANUP(mount_table_free) struct mount_table table = { 0 };
	int ret = mount_table_read(0, &table, err);

	if (ret < 0)
		return ret;
	FOR_EACH_MOUNT (mount, &table)
		if (mount->is_layerfs && array_push(&devices, mount->device) < 0)
			return error_no_memory(err);
	return ranges_find_on(pid, devices.items, devices.count, ranges, err);
}

void range_list_free(range_list *ranges)
{
	for (size_t i = 0; i < ranges->count; i++)
		free(ranges->items[i].path);
	free(ranges->items);
	*ranges = (range_list){ 0 };
}

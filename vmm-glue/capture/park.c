/* layerfs_vmm_park(): a capture, and then the new snapshot in place of the guest's pages. */
#include "layers/control.h"
#include "vmm-glue/capture/capture.h"
#include "vmm-glue/capture/pause.h"
#include "vmm-glue/remap/remap.h"

struct park {
	struct layerfs_vmm *vmm;
	struct layerfs_store *store;
	const char *tag;
	const struct layerfs_vmm_capture_options *options;

	struct guest_ram ram;
	const char *mount; /* that is to serve the new snapshot */
	struct snapshot_file *from, *to;
	struct layerfs_snapshot *snapshot;
};

static void park_release(struct park *park)
{
	layerfs_snapshot_close(park->snapshot);
	snapshot_file_free(park->to);
	snapshot_file_free(park->from);
	guest_ram_free(&park->ram);
}

static bool serves(const struct known_mount *mount, const struct layerfs_store *store)
{
	return mount && mount->path && strcmp(mount->store, store->path) == 0;
}

/* No guest is about to run on it. */
static int open_idle(const struct park *park, const struct layerfs_id *id,
		     struct snapshot_file **file, struct layerfs_error *err)
{
	int ret =
		snapshot_file_open_in(park->mount, id, guest_ram_file_name(&park->ram), file, err);

	if (ret == 0)
		control_idle((*file)->fd);
	return ret;
}

/* The guest's own, or for a guest that was booted, any. */
static int find_mount(struct park *park, struct layerfs_error *err)
{
	const struct guest_ram *ram = &park->ram;
	const struct snapshot_file *parent = guest_ram_parent(ram);
	const struct known_mount *mount = ram->mount;

	for (size_t i = 0; !parent && !serves(mount, park->store) && i < ram->mounts.list.count;
	     i++)
		mount = &ram->mounts.list.items[i];
	if (!serves(mount, park->store))
		return error_set(err, -ENOENT,
				 "store %s has no mount%s that can be entered from here, to serve "
				 "the parked guest; see 'layerfs mount'",
				 park->store->path, parent ? " behind the guest" : "");
	park->mount = mount->path;
	return parent ? open_idle(park, &parent->id, &park->from, err) : 0;
}

static int with_regions(const struct park *park,
			int (*work)(const struct remap *, size_t, struct layerfs_error *),
			struct layerfs_error *err)
{
	const region_list *regions = &park->ram.regions;
	CLEANUP(array_freep) ARRAY(struct remap) parts = { 0 };

	for (size_t i = 0; i < regions->count; i++) {
		const struct region *region = &regions->items[i];
		const struct remap part = { .pid = park->ram.pid,
					    .origin = region->address - region->page * PAGE_BYTES,
					    .range = { region->page, region->count },
					    .from = park->from,
					    .to = park->to,
					    .paused = park->vmm->driver };

		if (array_push(&parts, part) < 0)
			return error_no_memory(err);
	}
	return work(parts.items, parts.count, err);
}

static int capture_and_remap(void *context, struct layerfs_error *err)
{
	struct park *park = context;
	int ret = capture_ram(park->vmm, &park->ram, park->store, park->tag, park->options,
			      &park->snapshot, err);

	if (ret < 0)
		return ret;
	ret = open_idle(park, layerfs_snapshot_id(park->snapshot), &park->to, err);
	if (ret == 0)
		ret = with_regions(park, remap_process, err);
	return ret < 0 ? error_context(err, ret, "the guest is captured, but keeps its RAM") : 0;
}

int layerfs_vmm_park(struct layerfs_vmm *vmm, struct layerfs_store *store, const char *tag,
		     const struct layerfs_vmm_capture_options *options,
		     struct layerfs_vmm_capture_report *report, struct layerfs_error *err)
{
	CLEANUP(park_release)
	struct park park = { .vmm = vmm, .store = store, .tag = tag, .options = options };
	CLEANUP(closep) int turn = remap_take_turn(vmm->pid, true, err);
	int ret = turn < 0 ? turn : vmm_find_ram(vmm, store->path, &park.ram, err);

	if (ret == 0)
		ret = guest_ram_open(&park.ram, store, err);
	if (ret == 0)
		ret = find_mount(&park, err);
	if (ret == 0)
		ret = with_regions(&park, remap_check, err);
	if (ret == 0)
		ret = vmm->driver ? vmm_while_paused(vmm, RESUME_ON_FAILURE, capture_and_remap,
						     &park, err)
				  : capture_and_remap(&park, err);
	if (ret == 0 && report)
		*report = (struct layerfs_vmm_capture_report){ .id = park.to->id };
	return ret;
}

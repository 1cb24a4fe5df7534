#include "vmm-glue/capture/capture.h"

#include <fcntl.h>
#include <jansson.h>

#include "layers/records/tagging.h"
#include "layers/write/input.h"
#include "support/io.h"
#include "support/options.h"
#include "vmm-glue/capture/chain.h"
#include "vmm-glue/capture/disks.h"
#include "vmm-glue/capture/open_files.h"
#include "vmm-glue/capture/page_copy.h"
#include "vmm-glue/capture/pause.h"
#include "vmm-glue/process/commit.h"
#include "vmm-glue/process/device_io.h"

/* Fewer pages are copied in less time than it takes to begin a watch. */
#define WATCH_FROM_PAGES (10 * MIB / PAGE_BYTES)

struct capture {
	struct layerfs_vmm *vmm;
	struct guest_ram *ram;
	struct layerfs_store *store;
	const char *tag;
	const struct layerfs_vmm_capture_options *options;

	struct chain chain;
	struct page_copy copy;
	struct disks disks;
	struct stat *added_states;
	char *state;
	size_t state_len;
};

static void capture_release(struct capture *capture)
{
	chain_close(&capture->chain);
	page_copy_free(&capture->copy);
	disks_close(&capture->disks);
	free(capture->added_states);
	free(capture->state);
}

/* Before a guest is disturbed in vain. */
static int check_added_files(const struct capture *capture, struct layerfs_error *err)
{
	const struct layerfs_vmm_capture_options *options = capture->options;

	for (size_t i = 0; i < options->file_count; i++) {
		const struct layerfs_import_file *file = &options->files[i];

		if (strcmp(file->name, guest_ram_file_name(capture->ram)) == 0 ||
		    (capture->vmm->driver && strcmp(file->name, LAYERFS_STATE_FILE) == 0))
			return error_set(err, -EEXIST,
					 "the capture makes '%s' itself; add %s under another name",
					 file->name, file->path);
		if (strcmp(file->path, "-") != 0 && access(file->path, R_OK) < 0)
			return error_errno(err, "cannot read %s", file->path);
	}
	return input_check_distinct(NULL, options->files, options->file_count, err);
}

/* During the pause. They are read after it, and must still be of the same moment as the memory. */
static int stat_added_files(struct capture *capture, struct layerfs_error *err)
{
	const struct layerfs_vmm_capture_options *options = capture->options;
	int ret = 0;

	capture->added_states = calloc(options->file_count + 1, sizeof(*capture->added_states));
	if (!capture->added_states)
		return error_no_memory(err);
	for (size_t i = 0; ret == 0 && i < options->file_count; i++)
		ret = input_stat(options->files[i].path, &capture->added_states[i], err);
	return ret;
}

/* What can be done for the copy while the guest still runs. */
static int prepare_copy(struct capture *capture, struct layerfs_error *err)
{
	struct layerfs_vmm *vmm = capture->vmm;
	const bool has_many = page_set_pages(&capture->chain.differing) >= WATCH_FROM_PAGES;
	bool running = !vmm->is_held;

	/* A process's pages would be read twice in the stop, which takes as long as to hash them.
	 */
	if (!has_many && !vmm->driver &&
	    page_set_unite(&capture->copy.equal, &capture->chain.differing) < 0)
		return error_no_memory(err);
	if (running && has_many &&
	    (!vmm->driver || vmm->driver->is_running(vmm, &running, NULL) == 0) && running)
		watch_begin(&capture->copy.watch, capture->ram, capture->chain.stack);
	return page_copy_prepare(&capture->copy, capture->ram, capture->store, err);
}

/* The process has run since it was located, and may have writers that nothing shows. */
static int copy_frozen(void *context, const struct frozen *process, struct layerfs_error *err)
{
	struct capture *capture = context;
	int ret = device_io_check(process, err);

	if (ret == 0)
		ret = stat_added_files(capture, err);
	if (ret == 0)
		ret = guest_ram_locate(capture->ram, err);
	if (ret < 0)
		return ret;
	page_copy_compare(&capture->copy, capture->ram, capture->chain.stack);
	ret = page_copy_take(&capture->copy, capture->ram, capture->store, err);
	return ret ?: page_copy_check(&capture->copy, capture->ram, err);
}

static int copy_process(struct capture *capture, struct layerfs_error *err)
{
	const struct guest_ram *ram = capture->ram;
	int ret = prepare_copy(capture, err);
	const uint64_t start = now_ns();

	if (ret == 0)
		ret = process_while_frozen(ram->pid, copy_frozen, capture, err);
	capture->vmm->paused_ns = now_ns() - start;
	if (ret == 0 && guest_ram_missing_pages(ram) > 0)
		store_warn(capture->store,
			   "the regions leave out %s of %s, which stay as the parent has them",
			   size_text(guest_ram_missing_pages(ram) * PAGE_BYTES).text,
			   guest_ram_file_name(ram));
	return ret;
}

/* The devices go first, since saving one may write to the guest's memory. */
static int copy_paused(void *context, struct layerfs_error *err)
{
	struct capture *capture = context;
	int ret = capture->vmm->driver->save_devices(capture->vmm, err);

	if (ret == 0)
		ret = stat_added_files(capture, err) ?: disks_take(&capture->disks, err);
	return ret ?: page_copy_take(&capture->copy, capture->ram, capture->store, err);
}

static int copy_guest(struct capture *capture, struct layerfs_error *err)
{
	struct layerfs_vmm *vmm = capture->vmm;
	const struct vmm_driver *driver = vmm->driver;
	int ret = driver->begin_save ? driver->begin_save(vmm, err) : 0;

	if (ret == 0 && !(capture->options->flags & LAYERFS_VMM_CAPTURE_NO_DISKS))
		ret = disks_open(&capture->disks, vmm, capture->store, &capture->ram->mounts, err);
	if (ret == 0)
		ret = prepare_copy(capture, err);
	if (ret == 0)
		ret = progress_advance(capture->store->progress, 0, err);
	if (ret == 0)
		ret = vmm_while_paused(vmm, RESUME_ALWAYS, copy_paused, capture, err);
	if (ret == 0)
		ret = driver->read_state(vmm, &capture->state, &capture->state_len, err);
	driver->end_save(vmm);
	return ret;
}

static int add_drives(const disk_list *disks, struct draft *draft, struct layerfs_error *err)
{
	json_auto_t *drives = json_object();
	CLEANUP(freep) char *text = NULL;

	for (size_t i = 0; i < disks->count; i++)
		if (json_object_set_new(drives, disks->items[i].id,
					json_string(disks->items[i].images.items[0].path)) < 0)
			return error_no_memory(err);
	text = json_dumps(drives, JSON_SORT_KEYS);
	return text ? draft_add_bytes(draft, DRIVES_FILE, text, strlen(text), err)
		    : error_no_memory(err);
}

static int add_disks(const void *context, struct draft *draft, struct layerfs_error *err)
{
	const struct capture *capture = context;
	const disk_list *drives = &capture->disks.drives;
	int ret = disks_add(&capture->disks, draft, err);

	if (ret == 0)
		ret = open_files_note(capture->ram, capture->store, draft, err);
	if (ret == 0 && drives->count > 0 && capture->vmm->driver->needs_drives)
		return add_drives(drives, draft, err);
	return ret;
}

/* Nobody asked for the last capture as the parent, so its damage need not fail this one. */
static bool can_do_without_chain(const struct capture *capture)
{
	if (!capture->added_states)
		return false;
	for (size_t i = 0; i < capture->options->file_count; i++)
		if (!S_ISREG(capture->added_states[i].st_mode) ||
		    strcmp(capture->options->files[i].path, "-") == 0)
			return false;
	return capture->chain.snapshot && !capture->options->parent;
}

static int store_copy(const struct capture *capture, struct layerfs_snapshot **snapshot,
		      struct layerfs_error *err)
{
	const struct layerfs_vmm_capture_options *options = capture->options;
	const struct layerfs_capture_file state = { .name = LAYERFS_STATE_FILE,
						    .bytes = capture->state,
						    .len = capture->state_len };
	CLEANUP(array_freep) page_set touched = guest_ram_touched(capture->ram);
	const struct commit commit = {
		.parent = capture->chain.snapshot ? &capture->chain.file
						  : guest_ram_parent(capture->ram),
		.mapped = guest_ram_parent(capture->ram),
		.name = guest_ram_file_name(capture->ram),
		.length = capture->ram->length,
		.runs = capture->copy.runs.items,
		.run_count = capture->copy.runs.count,
		.packed = capture->copy.packed,
		.touched = &touched,
		.files = &state,
		.file_count = capture->state != NULL,
		.add_more = add_disks,
		.context = capture,
		.added = options->files,
		.added_states = capture->added_states,
		.added_count = options->file_count,
		.resize = options->flags & LAYERFS_VMM_CAPTURE_RESIZE,
		.compression = options->compression,
		.chain = &capture->chain.key,
		.needs_sound_parent = can_do_without_chain(capture),
		.tag = capture->tag,
		.tagging = options->tagging,
	};

	return progress_advance(capture->store->progress, 0, err)
		       ?: commit_write(capture->store, &commit, snapshot, err);
}

static int take_and_store(struct capture *capture, struct layerfs_snapshot **snapshot,
			  struct layerfs_error *err)
{
	int ret = capture->vmm->driver ? copy_guest(capture, err) : copy_process(capture, err);

	watch_end(&capture->copy.watch);
	if (ret == 0)
		ret = page_copy_add_unwritten(&capture->copy, capture->ram,
					      &capture->chain.differing, capture->store, err);
	if (ret == 0)
		ret = store_copy(capture, snapshot, err);
	if (ret == 0)
		disks_settle(&capture->disks, *snapshot);
	return ret;
}

int capture_ram(struct layerfs_vmm *vmm, struct guest_ram *ram, struct layerfs_store *store,
		const char *tag, const struct layerfs_vmm_capture_options *options,
		struct layerfs_snapshot **snapshot, struct layerfs_error *err)
{
	const struct capture fresh = {
		.vmm = vmm, .ram = ram, .store = store, .tag = tag, .options = options
	};
	CLEANUP(capture_release) struct capture capture = fresh;
	int ret = OPTIONS_CHECK(options, LAYERFS_VMM_CAPTURE_RESIZE | LAYERFS_VMM_CAPTURE_NO_DISKS,
				err);

	if (ret == 0)
		ret = tagging_check(store, tag, options->tagging, err);
	if (ret == 0)
		ret = check_added_files(&capture, err);
	if (ret == 0)
		ret = chain_open(&capture.chain, store, ram, options->parent, err);
	if (ret == 0)
		ret = take_and_store(&capture, snapshot, err);
	if (ret != -EBADMSG || !can_do_without_chain(&capture))
		return ret;
	/* From the start, since the copy lacks the pages that the chain has. */
	capture_release(&capture);
	capture = fresh;
	chain_begin(&capture.chain, ram);
	return take_and_store(&capture, snapshot, err);
}

int layerfs_vmm_capture(struct layerfs_vmm *vmm, struct layerfs_store *store, const char *tag,
			const struct layerfs_vmm_capture_options *options,
			struct layerfs_vmm_capture_report *report, struct layerfs_error *err)
{
	CLEANUP(guest_ram_free) struct guest_ram ram = { 0 };
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	int ret = vmm_find_ram(vmm, store->path, &ram, err) ?: guest_ram_open(&ram, store, err);

	if (ret == 0)
		ret = capture_ram(vmm, &ram, store, tag, options, &snapshot, err);
	if (ret == 0 && report)
		*report = (struct layerfs_vmm_capture_report){ .id = *layerfs_snapshot_id(snapshot),
							       .paused_ns = vmm->paused_ns };
	return ret;
}

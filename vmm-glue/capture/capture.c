#include "vmm-glue/capture/capture.h"

#include <fcntl.h>

#include "layers/write/input.h"
#include "vmm-glue/capture/qemu_pause.h"
#include "vmm-glue/capture/qemu_state.h"
#include "vmm-glue/process/commit.h"
#include "vmm-glue/process/device_io.h"

static const char *memory_name(const struct guest_ram *ram)
{
	return guest_ram_parent(ram) ? ram->parent.file.name : MEMORY_FILE;
}

/* Before a guest is disturbed in vain. @reserved may be NULL. */
static int check_added_files(const struct capture *capture, const char *reserved,
			     struct layerfs_error *err)
{
	for (size_t i = 0; i < capture->added_count; i++) {
		const struct layerfs_import_file *file = &capture->added[i];

		if (strcmp(file->name, memory_name(capture->ram)) == 0 ||
		    (reserved && strcmp(file->name, reserved) == 0))
			return error_set(err, -EEXIST,
					 "the capture makes '%s' itself; add %s under another name",
					 file->name, file->path);
		if (strcmp(file->path, "-") != 0 && access(file->path, R_OK) < 0)
			return error_errno(err, "cannot read %s", file->path);
	}
	return input_check_distinct(NULL, capture->added, capture->added_count, err);
}

/* During the pause. They are read after it, and must still be of the same moment as the memory. */
static int stat_added_files(const struct capture *capture, struct stat **states,
			    struct layerfs_error *err)
{
	int ret = 0;

	*states = calloc(capture->added_count + 1, sizeof(**states));
	if (!*states)
		return error_no_memory(err);
	for (size_t i = 0; ret == 0 && i < capture->added_count; i++)
		ret = input_stat(capture->added[i].path, &(*states)[i], err);
	return ret;
}

/* @state may be NULL. */
static int store_copy(const struct capture *capture, const struct page_copy *copy,
		      const struct stat *added_states, const struct layerfs_capture_file *state,
		      struct layerfs_snapshot **snapshot, struct layerfs_error *err)
{
	const struct commit commit = {
		.parent = guest_ram_parent(capture->ram),
		.name = memory_name(capture->ram),
		.length = capture->ram->length,
		.runs = copy->runs.items,
		.run_count = copy->runs.count,
		.packed = copy->packed,
		.files = state,
		.file_count = state != NULL,
		.added = capture->added,
		.added_states = added_states,
		.added_count = capture->added_count,
		.resize = capture->resize,
		.compression = capture->compression,
		.tag = capture->tag,
	};
	int ret = progress_advance(capture->store->progress, 0, err);

	return ret < 0 ? ret : commit_write(capture->store, &commit, snapshot, err);
}

struct frozen_copy {
	const struct capture *capture;
	struct page_copy *copy;
	struct stat **added_states;
};

/* The process has run since it was located, and may have writers that nothing shows. */
static int copy_process(void *context, const struct frozen *process, struct layerfs_error *err)
{
	const struct frozen_copy *work = context;
	struct guest_ram *ram = work->capture->ram;
	int ret = device_io_check(process, err);

	if (ret == 0)
		ret = stat_added_files(work->capture, work->added_states, err);
	if (ret == 0)
		ret = guest_ram_locate(ram, err);
	if (ret == 0)
		ret = page_copy_take(work->copy, ram, work->capture->store, err);
	return ret < 0 ? ret : page_copy_check(work->copy, ram, err);
}

int capture_process(const struct capture *capture, struct layerfs_snapshot **snapshot,
		    struct layerfs_error *err)
{
	const struct guest_ram *ram = capture->ram;
	CLEANUP(page_copy_free) struct page_copy copy = { 0 };
	CLEANUP(freep) struct stat *added_states = NULL;
	struct frozen_copy work = { capture, &copy, &added_states };
	int ret = check_added_files(capture, NULL, err);

	if (ret == 0)
		ret = page_copy_prepare(&copy, ram, capture->store, err);
	if (ret == 0)
		ret = process_while_frozen(ram->pid, copy_process, &work, err);
	if (ret < 0)
		return ret;
	if (guest_ram_missing_pages(ram) > 0)
		store_warn(capture->store,
			   "the regions leave out %s of %s, which stay as the parent has them",
			   size_text(guest_ram_missing_pages(ram) * PAGE_BYTES).text,
			   memory_name(ram));
	return store_copy(capture, &copy, added_states, NULL, snapshot, err);
}

struct paused_work {
	const struct capture *capture;
	const struct qemu_machine *machine;
	struct qemu_state *state;
	struct page_copy *copy;
	struct stat **added_states;
};

/* The devices go first, since saving one may write to the guest's memory. */
static int copy_guest(void *context, struct layerfs_error *err)
{
	const struct paused_work *work = context;
	int ret = qemu_check_blockers(work->state->qmp, err);

	if (ret == 0)
		ret = qemu_state_save(work->state, &work->machine->firmware, err);
	if (ret == 0)
		ret = stat_added_files(work->capture, work->added_states, err);
	if (ret < 0)
		return ret;
	return page_copy_take(work->copy, work->capture->ram, work->capture->store, err);
}

int capture_qemu(const struct capture *capture, struct qmp *qmp, const struct qemu_machine *machine,
		 uint64_t *paused_ns, struct layerfs_snapshot **snapshot, struct layerfs_error *err)
{
	CLEANUP(qemu_state_release) struct qemu_state state = { 0 };
	CLEANUP(page_copy_free) struct page_copy copy = { 0 };
	CLEANUP(freep) char *stream = NULL;
	CLEANUP(freep) struct stat *added_states = NULL;
	struct paused_work work = { capture, machine, &state, &copy, &added_states };
	struct layerfs_capture_file file = { .name = STATE_FILE };
	int ret = check_added_files(capture, STATE_FILE, err);

	if (ret == 0)
		ret = qemu_warn_of_disks(qmp, capture->store, err);
	if (ret == 0)
		ret = qemu_state_prepare(&state, qmp, err);
	if (ret == 0)
		ret = page_copy_prepare(&copy, capture->ram, capture->store, err);
	if (ret == 0)
		ret = progress_advance(capture->store->progress, 0, err);
	if (ret == 0)
		ret = qemu_while_paused(qmp, copy_guest, &work, paused_ns, err);
	if (ret == 0)
		ret = qemu_state_encode(&state, &stream, &file.len, err);
	file.bytes = stream;
	return ret < 0 ? ret : store_copy(capture, &copy, added_states, &file, snapshot, err);
}

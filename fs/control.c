#include "fs/control.h"

#include "fs/cache/prefetch.h"
#include "fs/daemon/connection.h"
#include "fs/report.h"

/* A client hears of its progress, and can stop, after so many pages. */
#define WARM_ROUND_PAGES 8192

static int get_file(struct worker *worker, const struct open_file *directory, uint32_t entry,
		    struct locator *locator, struct content **file, const struct read_mode *mode,
		    struct layerfs_error *err)
{
	const struct node_key *key = &directory->handle->locator.key;
	int ret;

	if (key->kind != NODE_FILES)
		return -ENOTTY;
	*locator = locator_of(NODE_FILES, &key->id, entry);
	ret = content_get_file(&worker->contents, &locator->origin, file, mode, err);
	if (ret == 0)
		locator->key = (*file)->key;
	return ret;
}

/* The next pages of @set, or with data. Returns where to go on, or UINT64_MAX at the end. */
static uint64_t list_round(const struct stack *stack, const page_list *set, uint64_t next,
			   page_list *pages)
{
	const uint64_t end = set ? set->count : pages_in(stack->length);

	for (; next < end && (next = set ? next : stack_next_data(stack, next)) < end; next++) {
		if (pages->count == WARM_ROUND_PAGES)
			return next;
		pages->items[pages->count++] = set ? set->items[next] : next;
	}
	return UINT64_MAX;
}

static int warm(struct worker *worker, const struct open_file *directory,
		struct control_warm *round, const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *file = NULL;
	CLEANUP(restore_putp) struct restore *restore = NULL;
	CLEANUP(array_freep) page_list pages = { 0 };
	const page_list *set = NULL;
	struct locator locator;
	int ret = get_file(worker, directory, round->file, &locator, &file, mode, err);

	if (ret < 0)
		return ret;
	/* It would take the warming for a guest's touches, and miss the real ones. */
	if (worker->state->options.record) {
		*round = (struct control_warm){ .page = UINT64_MAX };
		return 0;
	}
	if (array_reserve(&pages, WARM_ROUND_PAGES) < 0)
		return error_no_memory(err);
	restore = round->flags & WARM_ALL ? NULL : restore_get(worker, &locator.origin);
	if (restore && restore_load(worker, restore))
		set = &restore->set.pages;
	round->page = list_round(file->stack, set, round->page, &pages);
	round->pages_read = pages.count;
	round->pages_in_all = set ? set->count : file->stack->data_pages;
	ret = prefetch_warm(worker, restore, &locator, file,
			    round->flags & WARM_COMPOSED ? MAPPING_COMPOSED : MAPPING_FLAT, &pages,
			    mode);
	return ret < 0 ? error_cause(err, ret, "cannot warm snapshot %s",
				     id_hex(&locator.origin.id).text)
		       : 0;
}

static int fetch(struct worker *worker, const struct open_file *directory,
		 const struct control_fetch *wanted, const struct read_mode *mode,
		 struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *file = NULL;
	CLEANUP(reader_freep) struct reader *reader = NULL;
	uint8_t bytes[PAGE_BYTES];
	struct locator locator;
	int ret = get_file(worker, directory, wanted->file, &locator, &file, mode, err);

	if (ret == 0)
		ret = reader_new(mode, &reader, err);
	for (uint64_t page = wanted->page; ret == 0 && page - wanted->page < wanted->count &&
					   page < pages_in(file->stack->length);
	     page++)
		ret = reader_read_pages(reader, file->stack, bytes, page, 1, err);
	return ret;
}

void control_answer(struct worker *worker, struct thread *thread)
{
	const uint8_t *bytes = thread->slot->request.bytes + sizeof(struct fuse_in_header);
	struct {
		struct fuse_ioctl_out header;
		union {
			struct control_status status;
			struct control_warm warm;
			struct control_fetch fetch;
		};
	} reply = { 0 };
	struct prefetch next = { .thread = thread };
	struct fuse_ioctl_in request;
	struct layerfs_error err;
	struct open_file *file;
	int ret = 0;

	/* The kernel takes both sizes from the command's number. */
	memcpy(&request, bytes, sizeof(request));
	memcpy(&reply.status, bytes + sizeof(request), MIN(request.in_size, sizeof(reply.status)));
	file = handles_find(&worker->handles, request.fh);
	if (request.cmd == CONTROL_WARM || request.cmd == CONTROL_FETCH)
		thread_will_block(thread);
	if (request.cmd == CONTROL_STATUS)
		report_status(worker, &reply.status);
	else if (request.cmd == CONTROL_WARM && file)
		ret = warm(worker, file, &reply.warm, &thread->mode, &err);
	else if (request.cmd == CONTROL_FETCH && file)
		ret = fetch(worker, file, &reply.fetch, &thread->mode, &err);
	else if ((request.cmd == CONTROL_IDLE || request.cmd == CONTROL_RUNNING) && file)
		next.restore = restore_expect(worker, file, (pid_t)thread->slot->request.header.pid,
					      request.cmd == CONTROL_IDLE);
	else if (request.cmd == CONTROL_COMPOSING && file)
		prefetch_note_composing(worker, file);
	else
		ret = -ENOTTY;
	if (next.restore)
		prefetch_cancel(&next, request.cmd == CONTROL_IDLE);
	if (ret < 0 && ret != -ENOTTY)
		ret = worker_fail(worker, ret, &err);
	connection_reply(worker->state->device_fd, thread->slot->request.header.unique, ret, &reply,
			 sizeof(reply.header) + request.out_size);
	prefetch_run(worker, &next);
}

#include "fs/open.h"

#include <sys/stat.h>

#include "fs/cache/populate.h"

static int open_locator(struct worker *worker, struct thread *thread, const struct locator *locator,
			struct open_file **file, struct layerfs_error *err)
{
	uint64_t unique = thread->slot->request.header.unique;
	struct tree tree = worker_tree(worker, thread);
	const struct content *content;
	int ret = handles_open(&worker->handles, locator, unique, file, err);

	if (ret < 0)
		return ret;
	ret = tree_check_origin(&tree, locator, err);
	if (ret == 0 && key_file_type(&locator->key) == S_IFREG && !key_is_report(&locator->key))
		ret = open_file_content(*file, &worker->contents, &content, &thread->mode, err);
	if (ret < 0)
		handles_close(&worker->handles, *file);
	return ret;
}

static int open_any_origin(struct worker *worker, struct thread *thread, uint64_t node_id,
			   pid_t opener, struct open_file **file, struct layerfs_error *err)
{
	struct locator locators[2];
	int ret;

	nodes_locators(&worker->nodes, node_id, (uint32_t)opener, locators);
	ret = open_locator(worker, thread, &locators[0], file, err);
	if (ret != -ENOENT || !key_has_many_origins(&locators[0].key))
		return ret;
	/* As through /proc/PID/fd, with no lookup: any snapshot that has it will do. */
	handles_find_origin(&worker->handles, &locators[1]);
	ret = open_locator(worker, thread, &locators[1], file, err);
	return ret == -ENOENT ? -ESTALE : ret;
}

int open_node(struct worker *worker, struct thread *thread, uint64_t node_id,
	      struct open_file **out, struct prefetch *next, struct layerfs_error *err)
{
	const struct mount_options *options = &worker->state->options;
	const pid_t opener = (pid_t)thread->slot->request.header.pid;
	int ret = open_any_origin(worker, thread, node_id, opener, out, err);
	struct open_file *file = ret < 0 ? NULL : *out;

	if (!file || !file->content)
		return ret;
	if (content_is_data(file->content)) {
		file->handle->node_id = node_id;
		populate_identify(opener, file);
		state_count(worker->state, COUNT_OPENS, file->reader == READER_CLIENT);
	}
	if (file->reader == READER_CLIENT &&
	    (options->prefetch || options->record || !options->no_learning))
		next->restore = restore_note_open(worker, file, opener);
	if (next->restore && options->prefetch && !options->record)
		prefetch_note_open(worker, file, next);
	return 0;
}

void open_close(struct worker *worker, struct open_file *file)
{
	if (!file)
		return;
	restore_note_close(worker, file);
	handles_close(&worker->handles, file);
}

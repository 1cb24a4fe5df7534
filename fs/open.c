#include "fs/open.h"

#include <sys/stat.h>

#include "fs/cache/populate.h"
#include "fs/cache/record.h"
#include "fs/daemon/threads.h"

static int open_place(struct worker *worker, const struct place *place, struct open_file **file,
		      struct layerfs_error *err)
{
	uint64_t unique = threads_current()->slot->request.header.unique;
	const struct content *content;
	int ret = handles_open(&worker->handles, place, unique, file, err);

	if (ret < 0)
		return ret;
	ret = tree_check_origin(&worker->tree, place, err);
	if (ret == 0 && key_file_type(&place->key) == S_IFREG && !key_is_report(&place->key))
		ret = open_file_content(*file, &worker->tree.contents, &content, err);
	if (ret < 0)
		handles_close(&worker->handles, *file);
	return ret;
}

static int open_any_origin(struct worker *worker, uint64_t node_id, pid_t thread,
			   struct open_file **file, struct layerfs_error *err)
{
	struct place places[2];
	int ret;

	nodes_places(&worker->nodes, node_id, (uint32_t)thread, places);
	ret = open_place(worker, &places[0], file, err);
	if (ret != -ENOENT || !key_has_many_origins(&places[0].key))
		return ret;
	/* As through /proc/PID/fd, with no lookup: any snapshot that has it will do. */
	handles_find_origin(&worker->handles, &places[1]);
	ret = open_place(worker, &places[1], file, err);
	return ret == -ENOENT ? -ESTALE : ret;
}

int open_node(struct worker *worker, uint64_t node_id, bool is_writable, struct open_file **out,
	      struct prefetch *next, struct layerfs_error *err)
{
	const pid_t opener = (pid_t)threads_current()->slot->request.header.pid;
	int ret = open_any_origin(worker, node_id, opener, out, err);
	struct open_file *file = ret < 0 ? NULL : *out;

	if (!file || !file->content)
		return ret;
	if (content_is_data(file->content)) {
		file->handle->node_id = node_id;
		populate_identify(opener, file);
		state_count(worker->state, COUNT_OPENS, file->reader == READER_CLIENT);
	}
	if (worker->state->options.record)
		record_open(worker, file);
	else
		prefetch_note_open(worker, file, is_writable, next);
	return 0;
}

void open_close(struct worker *worker, struct open_file *file)
{
	if (!file)
		return;
	record_close(worker, file);
	handles_close(&worker->handles, file);
}

#include "cli/census.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#include "support/io.h"
#include "support/mount_table.h"
#include "support/proc.h"
#include "vmm-glue/process/ranges.h"

static const struct layerfs_id unknown_id;

static int by_id_then_name(const void *left, const void *right)
{
	const struct tag *a = left, *b = right;

	return id_compare(&a->id, &b->id) ?: strcmp(a->name, b->name);
}

/* Through the mount, since the caller may be a tenant who cannot read the store. */
static int read_tags(struct census *census, int root)
{
	CLEANUP(closedirp) DIR *dir = open_directory(root, "tags");
	struct dirent *entry;

	while (dir && next_entry(dir, &entry) > 0) {
		char target[128] = "";
		struct tag tag = { 0 };

		if (readlinkat(dirfd(dir), entry->d_name, target, sizeof(target) - 1) < 0 ||
		    !id_from_hex(&tag.id, basename(target)))
			continue;
		if (array_reserve(&census->tags, 1) < 0 || !(tag.name = strdup(entry->d_name)))
			return -ENOMEM;
		census->tags.items[census->tags.count++] = tag;
	}
	if (census->tags.count > 0)
		qsort(census->tags.items, census->tags.count, sizeof(struct tag), by_id_then_name);
	return 0;
}

static bool holds_inode(int snapshots, const char *name, ino_t inode)
{
	CLEANUP(closedirp) DIR *dir = open_directory(snapshots, name);
	struct dirent *entry;
	struct stat st;

	while (dir && next_entry(dir, &entry) > 0)
		if (entry->d_type != DT_DIR && fstatat(dirfd(dir), entry->d_name, &st, 0) == 0 &&
		    st.st_ino == inode)
			return true;
	return false;
}

struct walk {
	struct census *census;
	int root;
	ino_t last_inode; /* that was searched for, since clones come in crowds */
	struct layerfs_id last_id;
};

/* A jail shows a snapshot's file under a name of its own, but with the same inode. */
static struct layerfs_id snapshot_of(struct walk *walk, const struct mapped_range *range)
{
	CLEANUP(closedirp) DIR *dir = NULL;
	struct dirent *entry;

	if (!id_equal(&range->id, &unknown_id))
		return range->id;
	if (range->inode == walk->last_inode)
		return walk->last_id;
	walk->last_inode = range->inode;
	dir = open_directory(walk->root, "snapshots");
	while (dir && next_entry(dir, &entry) > 0)
		if (holds_inode(dirfd(dir), entry->d_name, range->inode) &&
		    id_from_hex(&walk->last_id, entry->d_name))
			return walk->last_id;
	return walk->last_id = unknown_id;
}

/* The ranges of one process come one after the other. */
static int add_range(void *context, pid_t pid, const struct mapped_range *range,
		     struct layerfs_error *err)
{
	struct walk *walk = context;
	struct census *census = walk->census;
	struct mapper mapper = { .snapshot = snapshot_of(walk, range),
				 .pid = pid,
				 .composed = range->composed,
				 .usage = range->usage };

	for (size_t i = census->mappers.count; i-- > 0 && census->mappers.items[i].pid == pid;) {
		struct mapper *known = &census->mappers.items[i];

		if (id_equal(&known->snapshot, &mapper.snapshot)) {
			known->composed |= mapper.composed;
			usage_add(&known->usage, &mapper.usage);
			return 0;
		}
	}
	snprintf(mapper.program, sizeof(mapper.program), "%s", process_name(pid).text);
	return array_push(&census->mappers, mapper) < 0 ? error_no_memory(err) : 0;
}

static int by_snapshot_then_pid(const void *left, const void *right)
{
	const struct mapper *a = left, *b = right;

	return id_compare(&a->snapshot, &b->snapshot) ?: a->pid - b->pid;
}

static int costliest_first(const void *left, const void *right)
{
	const struct mapped_snapshot *a = left, *b = right;

	if (a->usage.proportional_bytes != b->usage.proportional_bytes)
		return a->usage.proportional_bytes > b->usage.proportional_bytes ? -1 : 1;
	return a->mappers < b->mappers ? -1 : 1;
}

/* Snapshots and tags are both taken in the order of their IDs. */
static int add_snapshot(struct census *census, const struct mapper *first, size_t *next_tag)
{
	const struct layerfs_id *id = &first->snapshot;
	struct mapped_snapshot *snapshot;
	int ret = array_push(&census->snapshots,
			     (struct mapped_snapshot){ .id = id_equal(id, &unknown_id) ? NULL : id,
						       .mappers = first });

	for (; ret == 0 && *next_tag < census->tags.count; ++*next_tag) {
		const struct tag *tag = &census->tags.items[*next_tag];

		if (id_compare(&tag->id, id) > 0)
			break;
		snapshot = &census->snapshots.items[census->snapshots.count - 1];
		if (id_equal(&tag->id, id))
			ret = array_push(&snapshot->tags, tag->name);
	}
	return ret;
}

static int group_by_snapshot(struct census *census)
{
	struct mapper *mappers = census->mappers.items;
	size_t next_tag = 0;

	qsort(mappers, census->mappers.count, sizeof(*mappers), by_snapshot_then_pid);
	for (size_t i = 0; i < census->mappers.count; i++) {
		struct mapped_snapshot *snapshot;

		if ((i == 0 || !id_equal(&mappers[i].snapshot, &mappers[i - 1].snapshot)) &&
		    add_snapshot(census, &mappers[i], &next_tag) < 0)
			return -ENOMEM;
		snapshot = &census->snapshots.items[census->snapshots.count - 1];
		snapshot->mapper_count++;
		usage_add(&snapshot->usage, &mappers[i].usage);
		usage_add(&census->usage, &mappers[i].usage);
	}
	qsort(census->snapshots.items, census->snapshots.count, sizeof(struct mapped_snapshot),
	      costliest_first);
	return 0;
}

/* A call on a stalled mount cannot be given up, so a child makes the first. A refusal will do. */
static int await_answer(const char *path, uint64_t timeout_ms, struct layerfs_error *err)
{
	int ends[2] = { -1, -1 };
	pid_t child = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
	CLEANUP(closep) int ended = ends[0];

	if (child == 0) {
		/* Whoever reads our output must not wait for this process. */
		close(STDOUT_FILENO);
		close(STDERR_FILENO);
		_exit(statfs(path, &(struct statfs){ 0 }) < 0);
	}
	closep(&ends[1]);
	if (child < 0)
		return error_errno(err, "cannot start a process to ask %s", path);
	if (poll(&(struct pollfd){ .fd = ended }, 1, (int)MIN(timeout_ms, INT_MAX) ?: -1) > 0) {
		waitpid(child, NULL, 0);
		return 0;
	}
	kill(child, SIGKILL);
	return error_set(err, -ETIMEDOUT,
			 "%s gave no answer in %" PRIu64 " s; if its worker is stuck, "
			 "killing that starts a new one",
			 path, timeout_ms / 1000);
}

int census_take(struct census *census, uint64_t timeout_ms, struct layerfs_error *err)
{
	CLEANUP(closep) int root = -1;
	struct walk walk = { .census = census };
	int ret = await_answer(census->path, timeout_ms, err);

	if (ret < 0)
		return ret;
	walk.root = root = open(census->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (root < 0 || (access(census->path, X_OK) < 0 && errno == EACCES))
		return error_errno(err, "cannot open %s", census->path);
	ret = ranges_each_on_host(census->device, add_range, &walk, err);
	if (ret < 0)
		return ret;
	if (census->mappers.count > 0 &&
	    (read_tags(census, root) < 0 || group_by_snapshot(census) < 0))
		return error_no_memory(err);
	ret = control_status(census->path, &census->status, err);
	census->answers = ret == 0;
	if (ret == 0)
		mount_table_store(census->device, &census->store);
	return ret;
}

void census_free(struct census *census)
{
	for (size_t i = 0; i < census->snapshots.count; i++)
		free(census->snapshots.items[i].tags.items);
	free(census->snapshots.items);
	free(census->mappers.items);
	tag_list_free(&census->tags);
	free(census->store);
}

double sharing_factor(const struct layerfs_usage *usage)
{
	if (usage->proportional_bytes == 0)
		return 1;
	return (double)(usage->shared_bytes + usage->private_bytes) /
	       (double)usage->proportional_bytes;
}

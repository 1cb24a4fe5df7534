/* layerfs_status_read(): each mount's counters, and who maps which snapshot at what cost in RAM. */
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#include <layerfs/mount.h>

#include "layers/control.h"
#include "layers/store/tag.h"
#include "support/io.h"
#include "support/mount_table.h"
#include "support/options.h"
#include "support/proc.h"
#include "vmm-glue/process/ranges.h"

#define DEFAULT_TIMEOUT_MS 10000
#define KILLED_CHILD_MS 100

/* What one struct layerfs_mount_info points to. */
struct mount {
	struct layerfs_mount_info info;
	char path[PATH_MAX], *store;
	dev_t device;
	struct control_status answer;
	struct layerfs_counter counters[GAUGES_IN_USE + COUNTERS_IN_USE + LATENCY_BUCKETS + 1];
	tag_list tags;
	ARRAY(const char *) tag_names;
	ARRAY(struct layerfs_mapper) mappers;
	ARRAY(struct layerfs_mapped_snapshot) snapshots;

	int root;	  /* while it is read */
	ino_t last_inode; /* that was searched for, since clones come in crowds */
	struct layerfs_id last_id;
};

struct status {
	struct layerfs_status public;
	ARRAY(struct layerfs_mount_info) infos;
	ARRAY(struct mount *) mounts;
};

DEFINE_CLEANUP(struct layerfs_status *, layerfs_status_free)

static const struct layerfs_id unknown_id;

static int by_id_then_name(const void *left, const void *right)
{
	const struct tag *a = left, *b = right;

	return id_compare(&a->id, &b->id) ?: strcmp(a->name, b->name);
}

/* Through the mount, since the caller may be a tenant who cannot read the store. */
static int read_tags(struct mount *mount)
{
	CLEANUP(closedirp) DIR *dir = open_directory(mount->root, "tags");
	struct dirent *entry;

	while (dir && next_entry(dir, &entry) > 0) {
		char target[128] = "";
		struct tag tag = { 0 };

		if (readlinkat(dirfd(dir), entry->d_name, target, sizeof(target) - 1) < 0 ||
		    !id_from_hex(&tag.id, basename(target)))
			continue;
		if (array_reserve(&mount->tags, 1) < 0 || !(tag.name = strdup(entry->d_name)))
			return -ENOMEM;
		mount->tags.items[mount->tags.count++] = tag;
	}
	if (mount->tags.count > 0)
		qsort(mount->tags.items, mount->tags.count, sizeof(struct tag), by_id_then_name);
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

/* A jail shows a snapshot's file under a name of its own, but with the same inode. */
static struct layerfs_id snapshot_of(struct mount *mount, const struct mapped_range *range)
{
	CLEANUP(closedirp) DIR *dir = NULL;
	struct dirent *entry;

	if (!id_equal(&range->id, &unknown_id))
		return range->id;
	if (range->inode == mount->last_inode)
		return mount->last_id;
	mount->last_inode = range->inode;
	dir = open_directory(mount->root, "snapshots");
	while (dir && next_entry(dir, &entry) > 0)
		if (holds_inode(dirfd(dir), entry->d_name, range->inode) &&
		    id_from_hex(&mount->last_id, entry->d_name))
			return mount->last_id;
	return mount->last_id = unknown_id;
}

/* The ranges of one process come one after the other. */
static int add_range(void *context, pid_t pid, const struct mapped_range *range,
		     struct layerfs_error *err)
{
	struct mount *mount = context;
	struct layerfs_mapper mapper = { .snapshot = snapshot_of(mount, range),
					 .pid = pid,
					 .composed = range->composed,
					 .usage = range->usage };

	for (size_t i = mount->mappers.count; i-- > 0 && mount->mappers.items[i].pid == pid;) {
		struct layerfs_mapper *known = &mount->mappers.items[i];

		if (id_equal(&known->snapshot, &mapper.snapshot)) {
			known->composed |= mapper.composed;
			usage_add(&known->usage, &mapper.usage);
			return 0;
		}
	}
	snprintf(mapper.program, sizeof(mapper.program), "%s", process_name(pid).text);
	return array_push(&mount->mappers, mapper) < 0 ? error_no_memory(err) : 0;
}

static int by_snapshot_then_pid(const void *left, const void *right)
{
	const struct layerfs_mapper *a = left, *b = right;

	return id_compare(&a->snapshot, &b->snapshot) ?: a->pid - b->pid;
}

static int costliest_first(const void *left, const void *right)
{
	const struct layerfs_mapped_snapshot *a = left, *b = right;

	if (a->usage.proportional_bytes != b->usage.proportional_bytes)
		return a->usage.proportional_bytes > b->usage.proportional_bytes ? -1 : 1;
	return a->mappers < b->mappers ? -1 : 1;
}

/* Mappers and tags are both taken in the order of their IDs. */
static int group_by_snapshot(struct mount *mount)
{
	const struct tag *tag = mount->tags.items;
	struct layerfs_mapper *mappers = mount->mappers.items;
	struct layerfs_mapped_snapshot *snapshot = NULL;
	size_t tags_left = mount->tags.count;

	if (array_reserve(&mount->tag_names, tags_left + 1) < 0 ||
	    array_reserve(&mount->snapshots, mount->mappers.count) < 0)
		return -ENOMEM;
	qsort(mappers, mount->mappers.count, sizeof(*mappers), by_snapshot_then_pid);
	for (size_t i = 0; i < mount->mappers.count; i++) {
		const struct layerfs_id *id = &mappers[i].snapshot;

		if (!snapshot || !id_equal(id, &snapshot->mappers->snapshot)) {
			snapshot = &mount->snapshots.items[mount->snapshots.count++];
			*snapshot = (struct layerfs_mapped_snapshot){
				.id = id_equal(id, &unknown_id) ? NULL : id,
				.tags = mount->tag_names.items + mount->tag_names.count,
				.mappers = &mappers[i],
			};
		}
		for (; tags_left > 0 && id_compare(&tag->id, id) <= 0; tag++, tags_left--) {
			if (id_equal(&tag->id, id)) {
				mount->tag_names.items[mount->tag_names.count++] = tag->name;
				snapshot->tag_count++;
			}
		}
		snapshot->mapper_count++;
		usage_add(&snapshot->usage, &mappers[i].usage);
		usage_add(&mount->info.usage, &mappers[i].usage);
	}
	qsort(mount->snapshots.items, mount->snapshots.count, sizeof(*snapshot), costliest_first);
	mount->info.snapshots = mount->snapshots.items;
	mount->info.snapshot_count = mount->snapshots.count;
	return 0;
}

/* A call on a stalled mount cannot be given up, so a child makes the first. A refusal will do. */
static int await_answer(const char *path, uint64_t timeout_ms, struct layerfs_error *err)
{
	/* Not fork(): the caller's handlers of that, and of SIGCHLD, have no part in this child. */
	pid_t child = (pid_t)syscall(SYS_clone, 0, 0, 0, 0, 0);
	CLEANUP(closep) int ended = child > 0 ? (int)syscall(SYS_pidfd_open, child, 0) : -1;
	struct pollfd end = { .fd = ended, .events = POLLIN };
	int ret = ended < 0 ? negative_errno() : 0;

	if (child == 0) {
		/* Whoever reads the caller's pipes must not wait for this process. */
		syscall(SYS_close_range, 0, ~0U, 0);
		syscall(SYS_exit, statfs(path, &(struct statfs){ 0 }) < 0);
	}
	if (ret == 0 && TEMP_FAILURE_RETRY(poll(&end, 1, (int)MIN(timeout_ms, INT_MAX) ?: -1)) <= 0)
		ret = -ETIMEDOUT;
	if (ret < 0 && child > 0 && kill(child, SIGKILL) == 0)
		poll(&end, 1, KILLED_CHILD_MS);
	if (child > 0)
		waitpid(child, NULL, WNOHANG | __WALL);
	if (ret != -ETIMEDOUT)
		return ret < 0 ? error_cause(err, ret, "cannot start a process to ask %s", path)
			       : 0;
	return error_set(err, ret,
			 "%s gave no answer in %" PRIu64 " s; if its worker is stuck, "
			 "killing that starts a new one",
			 path, timeout_ms / 1000);
}

/* They come as gauges, totals and buckets. */
static void add_counter(void *context, const char *key, uint64_t value)
{
	struct mount *mount = context;
	const size_t at = mount->info.counter_count++,
		     bucket = at - GAUGES_IN_USE - COUNTERS_IN_USE;
	struct layerfs_counter *counter = &mount->counters[at];

	snprintf(counter->key, sizeof(counter->key), "%s", key);
	counter->value = value;
	if (at < GAUGES_IN_USE)
		counter->kind =
			at < GAUGE_RECORDING ? LAYERFS_COUNTER_OTHER : LAYERFS_COUNTER_GAUGE;
	else if (at < GAUGES_IN_USE + COUNTERS_IN_USE)
		counter->kind = LAYERFS_COUNTER_TOTAL;
	if (bucket < ARRAY_SIZE(latency_bounds)) {
		counter->kind = LAYERFS_COUNTER_LATENCY;
		counter->bound_us = latency_bounds[bucket];
	}
}

static int read_mount(struct mount *mount, uint64_t timeout_ms, struct layerfs_error *err)
{
	CLEANUP(closep) int root = -1;
	int ret = await_answer(mount->path, timeout_ms, err);

	if (ret < 0)
		return ret;
	mount->root = root = open(mount->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (root < 0 || (access(mount->path, X_OK) < 0 && errno == EACCES))
		return error_errno(err, "cannot open %s", mount->path);
	ret = ranges_each_on_host(mount->device, add_range, mount, err);
	if (ret == 0 && mount->mappers.count > 0 &&
	    (read_tags(mount) < 0 || group_by_snapshot(mount) < 0))
		ret = error_no_memory(err);
	if (ret == 0)
		ret = control_status(mount->path, &mount->answer, err);
	if (ret < 0)
		return ret;
	mount_table_store(mount->device, &mount->store);
	control_status_each(&mount->answer, add_counter, mount);
	mount->info.store = mount->store;
	mount->info.counters = mount->counters;
	mount->info.outage = mount->answer.outage[0] ? mount->answer.outage : NULL;
	return 0;
}

/*
 * A mount that is bound to several places counts once. Unless it @is_named, one is left out that is
 * covered, just unmounted, or another user's, which FUSE keeps even root out of.
 */
static int add_mount(struct status *status, const char *path, dev_t device, bool is_named,
		     uint64_t timeout_ms, struct layerfs_error *err)
{
	struct layerfs_error cause;
	struct mount *mount;
	int ret;

	for (size_t i = 0; i < status->mounts.count; i++)
		if (status->mounts.items[i]->device == device)
			return 0;
	mount = array_reserve(&status->mounts, 1) < 0 ? NULL : calloc(1, sizeof(*mount));
	if (!mount)
		return error_no_memory(err);
	status->mounts.items[status->mounts.count++] = mount;
	snprintf(mount->path, sizeof(mount->path), "%s", path);
	mount->info.path = mount->path;
	mount->device = device;
	ret = read_mount(mount, timeout_or(timeout_ms, DEFAULT_TIMEOUT_MS), &cause);
	if (!is_named && (ret == -ENOENT || ret == -EACCES))
		return 0;
	if (ret == -ENOTCONN)
		error_format(&cause, ret, 0,
			     "the daemon of %s is gone; 'layerfs mount' there recovers it", path);
	if (ret < 0)
		mount->info.failure = cause;
	return array_push(&status->infos, mount->info) < 0 ? error_no_memory(err) : 0;
}

int layerfs_status_read(const char *mountpoint, uint64_t timeout_ms, struct layerfs_status **out,
			struct layerfs_error *err)
{
	struct status *status = calloc(1, sizeof(*status));
	CLEANUP(layerfs_status_freep) struct layerfs_status *public = (void *)status;
	CLEANUP(mount_table_free) struct mount_table table = { 0 };
	char path[PATH_MAX];
	dev_t device = 0;
	int ret;

	if (!status)
		return error_no_memory(err);
	if (mountpoint)
		ret = mountpoint_resolve(mountpoint, path, err)
			      ?: mountpoint_device(path, &device, err);
	else
		ret = mount_table_read(0, &table, err);
	if (ret == 0 && mountpoint)
		ret = add_mount(status, path, device, true, timeout_ms, err);
	FOR_EACH_MOUNT (mount, &table)
		if (ret == 0 && mount->is_layerfs && strcmp(mount->root, "/") == 0)
			ret = add_mount(status, mount->path, mount->device, false, timeout_ms, err);
	public->mounts = status->infos.items;
	public->mount_count = status->infos.count;
	if (ret == 0)
		*out = TAKE_PTR(public);
	return ret; // NOLINT(clang-analyzer-unix.Malloc)
}

void layerfs_status_free(struct layerfs_status *public)
{
	struct status *status = (struct status *)public;

	if (!status)
		return;
	for (size_t i = 0; i < status->mounts.count; i++) {
		struct mount *mount = status->mounts.items[i];

		free(mount->snapshots.items);
		free(mount->mappers.items);
		free(mount->tag_names.items);
		tag_list_free(&mount->tags);
		free(mount->store);
		free(mount);
	}
	free(status->mounts.items);
	free(status->infos.items);
	free(status);
}

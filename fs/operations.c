#include "fs/operations.h"

#include <xxhash.h>

#include "fs/cache/prefetch.h"
#include "fs/daemon/connection.h"
#include "fs/daemon/libfuse.h"
#include "fs/open.h"
#include "fs/report.h"
#include "fs/tree/clones.h"

#define YEAR ((uint64_t)365 * 24 * 60 * 60)
#define FOR_EVER ((double)YEAR)
#define READDIR_BYTES (8 * KIB)
/* What the kernel takes for "not known" in a directory entry. */
#define UNKNOWN_INODE 0xffffffff

static struct worker *worker_of(fuse_req_t req)
{
	return fuse_req_userdata(req);
}

/* See operations_answer(). */
static struct thread *thread_of(fuse_req_t req)
{
	return thread_of_number(fuse_req_ctx(req)->gid);
}

static void reply_failure(fuse_req_t req, int code, const struct layerfs_error *err)
{
	fuse_reply_err(req, -worker_fail(worker_of(req), code, err));
}

/*
 * Tools like rsync take files of one size and one time, in whole seconds, for equal. So the time
 * follows from the content alone: some second of the 40 years from 1981 on, which any archive
 * holds.
 */
static time_t time_of(const struct mount_state *state, const struct node_key *key)
{
	if (key->kind < NODE_TAG || key_is_in_clones(key))
		return state->mounted_at;
	return (time_t)(11 * YEAR + XXH3_64bits(key, sizeof(*key)) % (40 * YEAR));
}

/* Nothing in it ever changes but the blocks of a repaired stack: a new size would cut the cache. */
static struct stat fixed_attributes_of(struct worker *worker, fuse_ino_t ino)
{
	const struct node_key *key = nodes_key(&worker->nodes, ino);
	struct measures measures = nodes_measures(&worker->nodes, ino);
	struct timespec time = { .tv_sec = time_of(worker->state, key) };
	mode_t type = key_file_type(key);
	/* Copies inherit it, and guest memory holds secrets. */
	mode_t file_mode = worker->state->options.allow_other ? 0444 : 0400;

	if (measures.blocks == BLOCKS_UNKNOWN)
		measures.blocks = div_round_up(measures.size, 512);
	return (struct stat){
		.st_ino = key_inode(key),
		.st_mode = type | (type == S_IFREG   ? file_mode
				   : type == S_IFDIR ? 0555
						     : 0777),
		.st_nlink = 1,
		.st_uid = getuid(),
		.st_gid = getgid(),
		.st_size = (off_t)measures.size,
		.st_blocks = (blkcnt_t)measures.blocks,
		.st_atim = time,
		.st_mtim = time,
		.st_ctim = time,
	};
}

/* Returns for how long they hold. */
static double attributes_of(fuse_req_t req, fuse_ino_t ino, struct stat *attributes)
{
	struct worker *worker = worker_of(req);
	const struct node_key *key = nodes_key(&worker->nodes, ino);
	struct disk_attributes disk;

	*attributes = fixed_attributes_of(worker, ino);
	if (key->kind != NODE_CLONE_DISK)
		return FOR_EVER;
	attributes->st_mode = S_IFREG | (worker->state->options.read_only ? 0400 : 0600);
	thread_will_block(thread_of(req));
	if (clones_stat_disk(worker->access, &worker->contents, key, &disk, &thread_of(req)->mode,
			     NULL) == 0) {
		attributes->st_uid = disk.owner;
		attributes->st_blocks = (blkcnt_t)disk.measures.blocks;
		attributes->st_mtim = attributes->st_ctim = disk.written_at;
	}
	return 0;
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name)
{
	struct worker *worker = worker_of(req);
	struct tree tree = worker_tree(worker, thread_of(req));
	struct fuse_entry_param entry = { 0 };
	struct layerfs_error err;
	struct measures measures;
	struct locator child;
	int ret = tree_child(&tree, nodes_key(&worker->nodes, parent), name, &child, &err);

	if (ret == 0 && (!nodes_find(&worker->nodes, &child.key, &measures) ||
			 measures.blocks == BLOCKS_UNKNOWN))
		ret = tree_measure(&tree, &child, &measures, &err);
	if (ret == 0)
		ret = nodes_look_up(&worker->nodes, &child, &measures,
				    (uint32_t)fuse_req_ctx(req)->pid, &entry.ino, &err);
	if (ret < 0) {
		reply_failure(req, ret, &err);
		return;
	}
	entry.attr_timeout = attributes_of(req, entry.ino, &entry.attr);
	entry.entry_timeout = tree_name_is_volatile(&child.key) ? 0 : FOR_EVER;
	fuse_reply_entry(req, &entry);
}

static void on_forget(fuse_req_t req, fuse_ino_t ino, uint64_t lookups)
{
	nodes_forget(&worker_of(req)->nodes, ino, lookups);
	fuse_reply_none(req);
}

static void on_getattr(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info)
{
	struct stat attributes;
	const double timeout = attributes_of(req, ino, &attributes);

	(void)info;
	fuse_reply_attr(req, &attributes, timeout);
}

/* Root may give a clone to another user, and a VMM may set the length that a disk has. */
static void on_setattr(fuse_req_t req, fuse_ino_t ino, struct stat *wanted, int fields,
		       struct fuse_file_info *info)
{
	struct worker *worker = worker_of(req);
	const struct node_key *key = nodes_key(&worker->nodes, ino);
	CLEANUP(clone_closep) struct clone *clone = NULL;
	struct layerfs_error err;
	int ret = 0;

	if (key->kind != NODE_CLONE_DISK) {
		fuse_reply_err(req, EROFS);
		return;
	}
	if (fields & FUSE_SET_ATTR_MODE ||
	    (fields & FUSE_SET_ATTR_UID && fuse_req_ctx(req)->uid != 0) ||
	    (fields & FUSE_SET_ATTR_SIZE &&
	     (uint64_t)wanted->st_size != nodes_measures(&worker->nodes, ino).size)) {
		fuse_reply_err(req, EPERM);
		return;
	}
	if (fields & FUSE_SET_ATTR_UID) {
		thread_will_block(thread_of(req));
		ret = clone_open_id(worker->store, &key->id, &clone, &err)
			      ?: clone_give(clone, wanted->st_uid, clone->head.grantee, &err);
	}
	if (ret < 0)
		reply_failure(req, ret, &err);
	else
		on_getattr(req, ino, info);
}

/* After one refusal the kernel would send no other, not even for a clone's disk. */
static void on_fsync(fuse_req_t req, fuse_ino_t ino, int only_data, struct fuse_file_info *info)
{
	(void)ino;
	(void)only_data;
	(void)info;
	fuse_reply_err(req, 0);
}

static void on_readlink(fuse_req_t req, fuse_ino_t ino)
{
	struct worker *worker = worker_of(req);
	struct tree tree = worker_tree(worker, thread_of(req));
	struct layerfs_error err;
	char target[PATH_MAX];
	int ret = tree_link_target(&tree, nodes_key(&worker->nodes, ino), target, &err);

	if (ret < 0)
		reply_failure(req, ret, &err);
	else
		fuse_reply_readlink(req, target);
}

static void on_open(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info)
{
	struct worker *worker = worker_of(req);
	const struct node_key *key = nodes_key(&worker->nodes, ino);
	bool is_writable = (info->flags & O_ACCMODE) != O_RDONLY;
	struct layerfs_error err;
	struct prefetch next = { .thread = thread_of(req) };
	struct open_file *file;
	int ret;

	/* On success the kernel would empty its cache and set the size to 0, even for O_RDONLY. */
	if (info->flags & O_TRUNC || (is_writable && worker->state->options.read_only)) {
		fuse_reply_err(req, EROFS);
		return;
	}
	ret = open_node(worker, next.thread, ino, &file, &next, &err);
	if (ret < 0) {
		reply_failure(req, ret, &err);
		return;
	}

	info->fh = file->handle->number;
	if (key_file_type(key) == S_IFREG) {
		/* A write through the cache has changed everyone's page before it is refused. */
		info->direct_io = is_writable || key_is_report(key);
		info->keep_cache = !file->starts_cold;
		info->noflush = true;
	}
	fuse_reply_open(req, info);
	prefetch_run(worker, &next);
}

static void on_release(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info)
{
	struct worker *worker = worker_of(req);

	(void)ino;
	open_close(worker, handles_find(&worker->handles, info->fh));
	fuse_reply_err(req, 0);
}

/* False if there is no such entry. One that is damaged is listed, and fails when it is used. */
static bool describe_entry(struct tree *tree, const struct node_key *directory, const char *name,
			   struct stat *entry)
{
	struct node_key child = *directory;
	bool is_dot = strcmp(name, ".") == 0, is_dots = strcmp(name, "..") == 0;
	int ret = is_dot || is_dots ? 0 : tree_listed_child(tree, directory, name, &child);

	entry->st_ino = ret < 0 || is_dots ? UNKNOWN_INODE : key_inode(&child);
	entry->st_mode = ret < 0 ? 0 : key_file_type(&child);
	return ret != -ENOENT;
}

static void on_readdir(fuse_req_t req, fuse_ino_t ino, size_t size, off_t position,
		       struct fuse_file_info *info)
{
	struct worker *worker = worker_of(req);
	struct tree tree = worker_tree(worker, thread_of(req));
	const struct node_key *directory = nodes_key(&worker->nodes, ino);
	listing *names = &handles_find(&worker->handles, info->fh)->names;
	size_t used = 0, room = MIN(size, READDIR_BYTES);
	struct layerfs_error err;
	char buf[READDIR_BYTES];
	int ret = 0;

	if (position == 0 || names->count == 0)
		ret = listing_read(&tree, directory, names, &err);
	if (ret < 0) {
		reply_failure(req, ret, &err);
		return;
	}
	for (size_t i = listing_after(names, (uint64_t)position); i < names->count; i++) {
		const struct listed_name *listed = &names->items[i];
		struct stat entry = { 0 };
		size_t len;

		if (!describe_entry(&tree, directory, listed->name, &entry))
			continue;
		len = fuse_add_direntry(req, buf + used, room - used, listed->name, &entry,
					(off_t)listed->position);
		if (len > room - used)
			break;
		used += len;
	}
	fuse_reply_buf(req, buf, used);
}

/* The result of SEEK_DATA or SEEK_HOLE, or -ENXIO. @content is NULL for a report. */
static off_t seek(const struct content *content, uint64_t size, uint64_t offset, bool for_hole)
{
	uint64_t found = for_hole ? size : offset;

	if (offset >= size)
		return -ENXIO;
	if (content)
		found = content_seek(content, offset, for_hole);
	return for_hole || found < size ? (off_t)found : -ENXIO;
}

static void on_lseek(fuse_req_t req, fuse_ino_t ino, off_t offset, int whence,
		     struct fuse_file_info *info)
{
	struct worker *worker = worker_of(req);
	const struct content *content = NULL;
	struct layerfs_error err;
	int ret = 0;

	if (!key_is_report(nodes_key(&worker->nodes, ino)))
		ret = open_file_content(handles_find(&worker->handles, info->fh), &worker->contents,
					&content, &thread_of(req)->mode, &err);
	if (ret < 0) {
		reply_failure(req, ret, &err);
		return;
	}
	offset = seek(content, nodes_measures(&worker->nodes, ino).size, (uint64_t)offset,
		      whence == SEEK_HOLE);
	if (offset < 0)
		fuse_reply_err(req, (int)-offset);
	else
		fuse_reply_lseek(req, offset);
}

/* It shows no usage, which would tell a tenant about the rest of the store. */
static void on_statfs(fuse_req_t req, fuse_ino_t ino)
{
	const struct statvfs sizes = {
		.f_bsize = PAGE_BYTES,
		.f_frsize = PAGE_BYTES,
		.f_namemax = MAX_NAME_BYTES,
	};

	(void)ino;
	fuse_reply_statfs(req, &sizes);
}

static const struct fuse_lowlevel_ops operations = {
	.lookup = on_lookup,
	.forget = on_forget,
	.getattr = on_getattr,
	.setattr = on_setattr,
	.fsync = on_fsync,
	.readlink = on_readlink,
	.open = on_open,
	.opendir = on_open,
	.release = on_release,
	.releasedir = on_release,
	.readdir = on_readdir,
	.lseek = on_lseek,
	.statfs = on_statfs,
};

/*
 * 0 for a request that the table above answers. No other reaches libfuse: some builds of 3.18 take
 * a FUSE_STATX and never reply.
 */
static int refusal_of(uint32_t opcode)
{
	switch (opcode) {
	case FUSE_LOOKUP:
	case FUSE_FORGET:
	case FUSE_BATCH_FORGET:
	case FUSE_GETATTR:
	case FUSE_SETATTR:
	case FUSE_FSYNC:
	case FUSE_READLINK:
	case FUSE_OPEN:
	case FUSE_OPENDIR:
	case FUSE_RELEASE:
	case FUSE_RELEASEDIR:
	case FUSE_READDIR:
	case FUSE_LSEEK:
	case FUSE_STATFS:
		return 0;
	case FUSE_WRITE:
	case FUSE_FALLOCATE:
	case FUSE_COPY_FILE_RANGE:
	case FUSE_CREATE:
	case FUSE_MKNOD:
	case FUSE_MKDIR:
	case FUSE_SYMLINK:
	case FUSE_LINK:
	case FUSE_UNLINK:
	case FUSE_RMDIR:
	case FUSE_RENAME:
	case FUSE_RENAME2:
	case FUSE_SETXATTR:
	case FUSE_REMOVEXATTR:
		return -EROFS;
	default:
		return -ENOSYS;
	}
}

/* They may go through the store, load a deep stack, wait for a remote or save a working set. */
static bool may_take_long(const struct worker *worker, uint32_t opcode)
{
	return opcode == FUSE_LOOKUP || opcode == FUSE_OPEN || opcode == FUSE_OPENDIR ||
	       opcode == FUSE_READDIR || opcode == FUSE_LSEEK ||
	       (opcode == FUSE_RELEASE && worker->state->options.record);
}

void operations_answer(struct worker *worker, struct thread *thread)
{
	struct request_slot *slot = thread->slot;
	struct fuse_in_header *header = &slot->request.header;
	const struct fuse_buf request = { .mem = &slot->request, .size = header->len };
	int refusal = refusal_of(header->opcode);

	/* libfuse tells a handler little of its request. Nothing here needs the caller's group. */
	header->gid = thread_number(thread);
	if (!refusal && may_take_long(worker, header->opcode))
		thread_will_block(thread);
	if (refusal)
		connection_reply(worker->state->device_fd, header->unique, refusal, NULL, 0);
	else
		fuse_session_process_buf(worker->session, &request);
}

/* libfuse wants to see a handshake. Its reply goes to a request that the kernel does not know. */
static void repeat_handshake(struct fuse_session *session)
{
	struct {
		struct fuse_in_header header;
		struct fuse_init_in offer;
	} init = {
		.header = { .len = sizeof(init), .opcode = FUSE_INIT, .unique = UINT64_MAX - 1 },
		.offer = { .major = FUSE_KERNEL_VERSION, .minor = PROTOCOL_MINOR },
	};

	fuse_session_process_buf(session, &(struct fuse_buf){ .mem = &init, .size = sizeof(init) });
}

int operations_start(struct worker *worker, struct layerfs_error *err)
{
	char *argv[] = { "layerfs", NULL };
	struct fuse_args args = FUSE_ARGS_INIT(1, argv);
	char device[32];

	snprintf(device, sizeof(device), "/dev/fd/%d", worker->state->device_fd);
	worker->session = fuse_session_new(&args, &operations, sizeof(operations), worker);
	fuse_opt_free_args(&args);
	if (!worker->session || fuse_session_mount(worker->session, device) != 0)
		return error_set(err, -EIO, "libfuse does not take the connection");
	repeat_handshake(worker->session);
	return 0;
}

#include "layers/clone/clone.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/random.h>
#include <xxhash.h>

#include "layers/read/snapshot.h"
#include "layers/store/lease.h"
#include "support/bytes.h"
#include "support/io.h"
#include "support/parallel.h"

#define HEAD_FILE "head"
#define NEW_NAME_FILE "name"
#define HEAD_MAGIC "lfsclone"
#define HEAD_BYTES 80
#define HEAD_SUM_AT (HEAD_BYTES - 8)

/* The kernel tells a mount of a close only after close() has returned. */
#define CLOSE_WAIT_NS 1000000000ULL
#define CLOSE_POLL_US 2000

static int no_such_clone(const struct layerfs_store *store, const char *name,
			 struct layerfs_error *err)
{
	return error_set(err, -ENOENT, "no clone '%s' in store %s", name, store->path);
}

static int in_use(const char *name, struct layerfs_error *err)
{
	return error_set(err, -EBUSY, "clone '%s' is in use; end the VM or command that has it",
			 name);
}

static int write_failure(const struct clone *clone, int code, struct layerfs_error *err)
{
	return error_cause(err, code, "cannot write clone '%s' in store %s", clone->name,
			   clone->store->path);
}

static int write_head(int fd, const struct clone_head *head)
{
	uint8_t bytes[HEAD_BYTES] = HEAD_MAGIC;

	memcpy(bytes + 8, &head->snapshot, sizeof(head->snapshot));
	store_le(bytes + 40, 8, head->bottom);
	store_le(bytes + 48, 8, head->top);
	store_le(bytes + 56, 8, head->grantee);
	store_le(bytes + 64, 4, head->owner);
	store_le(bytes + 68, 4, head->is_temporary);
	store_le(bytes + HEAD_SUM_AT, 8, XXH3_64bits(bytes, HEAD_SUM_AT));
	return pwrite_all(fd, bytes, sizeof(bytes), 0);
}

static int read_head(int fd, struct clone_head *head)
{
	uint8_t bytes[HEAD_BYTES];
	int ret = pread_exact(fd, bytes, sizeof(bytes), 0);

	if (ret < 0)
		return ret == -ENODATA ? -EBADMSG : ret;
	if (memcmp(bytes, HEAD_MAGIC, 8) != 0 ||
	    load_le(bytes + HEAD_SUM_AT, 8) != XXH3_64bits(bytes, HEAD_SUM_AT))
		return -EBADMSG;
	memcpy(&head->snapshot, bytes + 8, sizeof(head->snapshot));
	head->bottom = load_le(bytes + 40, 8);
	head->top = load_le(bytes + 48, 8);
	head->grantee = load_le(bytes + 56, 8);
	head->owner = (uint32_t)load_le(bytes + 64, 4);
	head->is_temporary = (uint32_t)load_le(bytes + 68, 4);
	return head->bottom <= head->top && head->top < UINT32_MAX ? 0 : -EBADMSG;
}

static int head_failure(const struct clone *clone, int code, struct layerfs_error *err)
{
	if (code == -EBADMSG || code == -EMEDIUMTYPE)
		return error_set(err, -EBADMSG, "clone '%s' is damaged: its head is unreadable",
				 clone->name);
	return error_cause(err, code, "cannot read clone '%s' in store %s", clone->name,
			   clone->store->path);
}

static int lock_head(const struct clone *clone, int flags, int lock)
{
	CLEANUP(closep) int fd = clone_open_file(clone, HEAD_FILE, flags);

	if (fd >= 0 && TEMP_FAILURE_RETRY(flock(fd, lock)) < 0)
		return negative_errno();
	return TAKE_FD(fd);
}

int clone_read_head(const struct clone *clone, struct clone_head *head, struct layerfs_error *err)
{
	int ret = read_head(clone->head_fd, head);

	/* It may have been torn by a write. */
	if (ret == -EBADMSG) {
		CLEANUP(closep) int fd = lock_head(clone, O_RDONLY, LOCK_SH);

		ret = fd < 0 ? fd : read_head(fd, head);
	}
	return ret < 0 ? head_failure(clone, ret, err) : 0;
}

int clone_change_head(struct clone *clone, void (*change)(struct clone_head *, const void *value),
		      const void *value, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = lock_head(clone, O_RDWR, LOCK_EX);
	struct clone_head head;
	int ret;

	if (fd < 0)
		return write_failure(clone, fd, err);
	ret = read_head(fd, &head);
	if (ret < 0)
		return head_failure(clone, ret, err);
	change(&head, value);
	ret = write_head(fd, &head);
	if (ret < 0)
		return write_failure(clone, ret, err);
	clone->head = head;
	return 0;
}

int clone_sync(const struct clone *clone, struct layerfs_error *err)
{
	if (!clone->head.is_temporary && (fsync(clone->head_fd) < 0 || fsync(clone->dir_fd) < 0))
		return write_failure(clone, negative_errno(), err);
	return 0;
}

static void set_users(struct clone_head *head, const void *value)
{
	const struct clone_head *wanted = value;

	head->owner = wanted->owner;
	head->grantee = wanted->grantee;
}

int clone_give(struct clone *clone, uid_t owner, uint64_t grantee, struct layerfs_error *err)
{
	const struct clone_head wanted = { .owner = owner, .grantee = grantee };

	return clone_change_head(clone, set_users, &wanted, err) ?: clone_sync(clone, err);
}

int clone_open_file(const struct clone *clone, const char *name, int flags)
{
	CLEANUP(closep) int fd = -1;

	if (!(flags & O_CREAT))
		return open_regular(clone->dir_fd, name, flags, NULL);
	fd = openat(clone->dir_fd, name, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0)
		return negative_errno();
	return store_inherit_owner(clone->store->area_fds[AREA_CLONES], fd) ?: TAKE_FD(fd);
}

static struct clone *clone_new(struct layerfs_store *store, const struct layerfs_id *id,
			       const char *name)
{
	struct clone *clone = malloc(sizeof(*clone));

	if (!clone)
		return NULL;
	*clone = (struct clone){
		.store = store, .id = *id, .dir_fd = -1, .head_fd = -1, .holder = -1
	};
	snprintf(clone->name, sizeof(clone->name), "%s", name ? name : id_hex(id).text);
	return clone;
}

void clone_close(struct clone *clone)
{
	if (!clone)
		return;
	closep(&clone->dir_fd);
	closep(&clone->head_fd);
	closep(&clone->holder);
	if (clone->holder >= 0 && clone->head.is_temporary)
		clone_delete(clone->store, &clone->id, NULL, NULL);
	free(clone);
}

static int open_folder(struct clone *clone)
{
	clone->dir_fd = openat(clone->store->area_fds[AREA_CLONES], id_hex(&clone->id).text,
			       O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	return clone->dir_fd < 0 ? negative_errno() : 0;
}

static int open_as(struct layerfs_store *store, const struct layerfs_id *id, const char *name,
		   struct clone **out, struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *clone = clone_new(store, id, name);
	int ret;

	if (!clone)
		return error_no_memory(err);
	ret = store->area_fds[AREA_CLONES] < 0 ? -ENOENT : open_folder(clone);
	if (ret == 0)
		ret = clone->head_fd = clone_open_file(clone, HEAD_FILE, O_RDONLY);
	if (ret == -ENOENT)
		return no_such_clone(store, clone->name, err);
	ret = ret < 0 ? head_failure(clone, ret, err) : clone_read_head(clone, &clone->head, err);
	if (ret == 0)
		*out = TAKE_PTR(clone);
	return ret;
}

int clone_open_id(struct layerfs_store *store, const struct layerfs_id *id, struct clone **clone,
		  struct layerfs_error *err)
{
	return open_as(store, id, NULL, clone, err);
}

int clone_resolve(const struct layerfs_store *store, const char *name, struct layerfs_id *id,
		  struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	size_t len = 0;
	int ret = -ENOENT;

	if (layerfs_tag_check(name, NULL) == 0)
		ret = store_read(store, AREA_CLONES, name, ID_HEX_DIGITS, &text, &len, err);
	if (ret == -ENOENT)
		return no_such_clone(store, name, err);
	if (ret == -EFBIG || (ret == 0 && !id_from_hex(id, text)))
		return error_set(err, -EBADMSG, "clone '%s' is damaged: its file holds no ID",
				 name);
	return ret;
}

int clone_open(struct layerfs_store *store, const char *name, struct clone **out,
	       struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *clone = NULL;
	struct layerfs_id id;
	int ret;

	if (id_from_hex(&id, name)) {
		ret = open_as(store, &id, name, &clone, err);
		if (ret == -EBADMSG || (ret == 0 && !clone->head.is_temporary))
			return no_such_clone(store, name, err);
	} else {
		ret = clone_resolve(store, name, &id, err)
			      ?: open_as(store, &id, name, &clone, err);
		/* A name goes before its folder does. */
		if (ret == -ENOENT && clone_resolve(store, name, &id, NULL) == 0 &&
		    open_as(store, &id, name, &clone, err) == -ENOENT)
			return error_set(err, -EBADMSG, "clone '%s' is damaged: its head is gone",
					 name);
	}
	if (ret == 0)
		*out = TAKE_PTR(clone);
	return ret;
}

/* What holders lease, so that a mount can tell them from another mount. */
static struct layerfs_id held_id(const struct layerfs_id *id)
{
	struct layerfs_id other = *id;

	other.bytes[1] ^= 1;
	return other;
}

static int take_hold(struct clone *clone, struct layerfs_error *err)
{
	const struct layerfs_id held = held_id(&clone->id);

	if (clone->holder < 0)
		clone->holder = lease_holder_open(clone->store, err);
	return clone->holder < 0 ? clone->holder : lease_take(clone->holder, &held, err);
}

int clone_hold(struct clone *clone, struct layerfs_error *err)
{
	int ret = take_hold(clone, err);

	if (ret == 0 && !store_has(clone->store, AREA_CLONES, &clone->id))
		return no_such_clone(clone->store, clone->name, err);
	return ret;
}

bool clone_stays_open(int holder, const struct layerfs_id *id)
{
	for (const uint64_t start = now_ns(); lease_is_held(holder, id); usleep(CLOSE_POLL_US))
		if (now_ns() - start > CLOSE_WAIT_NS)
			return true;
	return false;
}

bool clone_is_in_use(int holder, const struct layerfs_id *id)
{
	const struct layerfs_id held = held_id(id);

	/* In this order, since a holder lets go once its VM has opened the disks. */
	return lease_is_held(holder, &held) || lease_is_held(holder, id);
}

int clone_claim(struct clone *clone, struct layerfs_error *err)
{
	int ret = clone_hold(clone, err);

	if (ret == 0 && (clone_stays_open(clone->holder, &clone->id) ||
			 clone_is_in_use(clone->holder, &clone->id)))
		return in_use(clone->name, err);
	return ret ?: clone_read_head(clone, &clone->head, err);
}

static int make_folder(struct clone *clone)
{
	const int area_fd = clone->store->area_fds[AREA_CLONES];
	int ret;

	if (area_fd < 0)
		return -EROFS;
	if (mkdirat(area_fd, id_hex(&clone->id).text, 0700) < 0)
		return negative_errno();
	ret = open_folder(clone) ?: store_inherit_owner(area_fd, clone->dir_fd);
	if (ret < 0)
		return ret;
	clone->head_fd = clone_open_file(clone, HEAD_FILE, O_RDWR | O_CREAT | O_EXCL);
	return clone->head_fd < 0 ? clone->head_fd : write_head(clone->head_fd, &clone->head);
}

static int sync_one(void *fds, size_t index, struct layerfs_error *err)
{
	(void)err;
	return fsync(((const int *)fds)[index]) < 0 ? negative_errno() : 0;
}

static int publish_name(const struct clone *clone)
{
	const int area_fd = clone->store->area_fds[AREA_CLONES];
	CLEANUP(closep) int fd = clone_open_file(clone, NEW_NAME_FILE, O_WRONLY | O_CREAT | O_EXCL);
	int fds[] = { fd, clone->head_fd, clone->dir_fd, area_fd, clone->store->fd };
	int ret = fd < 0 ? fd : write_all(fd, id_hex(&clone->id).text, ID_HEX_DIGITS);

	/* Side by side, they share one commit of a journal. */
	if (ret == 0)
		ret = parallel_for(ARRAY_SIZE(fds), ARRAY_SIZE(fds), sync_one, fds, NULL);
	if (ret < 0)
		return ret;
	if (renameat2(clone->dir_fd, NEW_NAME_FILE, area_fd, clone->name, RENAME_NOREPLACE) < 0)
		return negative_errno();
	if (fsync(area_fd) == 0)
		return 0;
	ret = negative_errno();
	unlinkat(area_fd, clone->name, 0);
	return ret;
}

int clone_create(struct layerfs_snapshot *snapshot, const char *name, uint64_t grantee,
		 struct clone **out, struct layerfs_error *err)
{
	struct layerfs_store *store = snapshot_store(snapshot);
	CLEANUP(clone_closep) struct clone *clone = NULL;
	CLEANUP(lease_end_turnp) int turn = -1;
	struct layerfs_id id;
	int ret = name ? layerfs_tag_check(name, err) : 0;

	if (ret < 0)
		return error_context(err, ret, "a clone's name is spelled like a tag");
	if (getrandom(&id, sizeof(id), 0) != sizeof(id))
		return error_errno(err, "cannot get random bytes");
	clone = clone_new(store, &id, name);
	if (!clone)
		return error_no_memory(err);
	clone->head = (struct clone_head){ .snapshot = *layerfs_snapshot_id(snapshot),
					   .grantee = grantee,
					   .owner = geteuid(),
					   .is_temporary = !name };
	turn = lease_exclude_gc(store, err);
	ret = turn < 0 ? turn : take_hold(clone, err);
	if (ret < 0)
		return ret;

	ret = make_folder(clone) ?: name ? publish_name(clone) : 0;
	if (ret == 0) {
		*out = TAKE_PTR(clone);
		return 0;
	}
	remove_tree(store->area_fds[AREA_CLONES], id_hex(&id).text);
	if (ret == -EEXIST)
		return error_set(err, ret, "clone '%s' exists; 'layerfs rm --clone %s' deletes it",
				 name, name);
	return write_failure(clone, ret, err);
}

int clone_delete(const struct layerfs_store *store, const struct layerfs_id *id, const char *name,
		 struct layerfs_error *err)
{
	const int area_fd = store->area_fds[AREA_CLONES];
	const struct layerfs_id held = held_id(id);
	const struct id_hex folder = id_hex(id);
	CLEANUP(closep) int locks = lease_seizer_open(store, err);
	struct layerfs_id named;
	int ret;

	if (locks < 0)
		return locks;
	if (!lease_try_seize(locks, &held) || !lease_try_seize(locks, id))
		return in_use(name ? name : folder.text, err);
	if (name && (clone_resolve(store, name, &named, NULL) < 0 || !id_equal(&named, id)))
		return no_such_clone(store, name, err);
	ret = name && (unlinkat(area_fd, name, 0) < 0 || fsync(area_fd) < 0)
		      ? negative_errno()
		      : remove_tree(area_fd, folder.text);
	if (ret < 0 && ret != -ENOENT)
		return error_cause(err, ret, "cannot delete clone '%s' in store %s",
				   name ? name : folder.text, store->path);
	return 0;
}

bool path_is_below_disks(const char *path)
{
	return string_starts(path, LAYERFS_DISKS_DIRECTORY "/");
}

uint64_t clone_path_number(const struct layerfs_id *id, const char *path)
{
	/* The author of a snapshot does not know the seed, and so cannot make two paths collide. */
	return XXH3_64bits_withSeed(path, strlen(path), load_le(id->bytes, 8));
}

const struct manifest_entry *clone_find_entry(const struct layerfs_id *id,
					      const struct manifest *manifest, uint64_t number)
{
	for (size_t i = 0; i < manifest->entry_count; i++)
		if (clone_path_number(id, manifest->entries[i].path) == number)
			return &manifest->entries[i];
	return NULL;
}

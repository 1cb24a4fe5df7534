#include "layers/read/snapshot.h"

#include "layers/read/reader.h"
#include "layers/store/envelope.h"
#include "layers/store/lease.h"
#include "layers/store/staging.h"
#include "layers/store/tag.h"

/* A tag can move, and gc take its old snapshot, between reading the tag and taking the lease. */
#define OPEN_ATTEMPTS 100

struct layerfs_snapshot {
	struct layerfs_store *store;
	int lease;
	struct manifest *manifest;
	ARRAY(const struct manifest_entry *) files;

	pthread_mutex_t lock;  /* for all below */
	struct stack **stacks; /* by entry */
	ARRAY(struct reader *) idle_readers;
};

int snapshot_adopt(struct layerfs_store *store, struct manifest *manifest, int lease_holder,
		   struct layerfs_snapshot **out, struct layerfs_error *err)
{
	CLEANUP(layerfs_snapshot_closep)
	struct layerfs_snapshot *snapshot = calloc(1, sizeof(*snapshot));

	if (!snapshot) {
		manifest_free(manifest);
		closep(&lease_holder);
		return error_no_memory(err);
	}
	*snapshot = (struct layerfs_snapshot){
		.store = store,
		.lease = lease_holder,
		.manifest = manifest,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.stacks = calloc(manifest->entry_count + 1, sizeof(struct stack *)),
	};
	if (!snapshot->stacks)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_no_memory(err);
	for (size_t i = 0; i < manifest->entry_count; i++)
		if (!manifest->entries[i].is_directory &&
		    array_push(&snapshot->files, &manifest->entries[i]) < 0)
			return error_no_memory(err);
	*out = TAKE_PTR(snapshot);
	return 0;
}

int snapshot_open_id(struct layerfs_store *store, const struct layerfs_id *id,
		     struct layerfs_snapshot **snapshot, struct layerfs_error *err)
{
	CLEANUP(closep) int lease = lease_holder_open(store, err);
	struct manifest *manifest = NULL;
	int ret = lease < 0 ? lease : lease_take(lease, id, err);

	if (ret == 0)
		ret = manifest_load_plain(store, id, &manifest, err);
	return ret != 0 ? ret : snapshot_adopt(store, manifest, TAKE_FD(lease), snapshot, err);
}

int layerfs_snapshot_open(struct layerfs_store *store, const char *name,
			  struct layerfs_snapshot **snapshot, struct layerfs_error *err)
{
	struct layerfs_id id;

	for (int attempt = 0; attempt < OPEN_ATTEMPTS; attempt++) {
		int ret = name_resolve(store, name, &id, err);

		if (ret < 0)
			return ret;
		ret = snapshot_open_id(store, &id, snapshot, err);
		if (ret != -ENOENT)
			return ret;
	}
	return error_set(
		err, -EBADMSG,
		"tag '%s': the manifest of its snapshot %s is missing; import or pull it again",
		name, id_hex(&id).text);
}

void layerfs_snapshot_close(struct layerfs_snapshot *snapshot)
{
	if (!snapshot)
		return;
	for (size_t i = 0; snapshot->stacks && i < snapshot->manifest->entry_count; i++)
		stack_free(snapshot->stacks[i]);
	for (size_t i = 0; i < snapshot->idle_readers.count; i++)
		reader_free(snapshot->idle_readers.items[i]);
	free(snapshot->idle_readers.items);
	free(snapshot->stacks);
	free(snapshot->files.items);
	manifest_free(snapshot->manifest);
	closep(&snapshot->lease);
	free(snapshot);
}

struct layerfs_store *snapshot_store(const struct layerfs_snapshot *snapshot)
{
	return snapshot->store;
}

const struct manifest *snapshot_manifest(const struct layerfs_snapshot *snapshot)
{
	return snapshot->manifest;
}

const struct layerfs_id *layerfs_snapshot_id(const struct layerfs_snapshot *snapshot)
{
	return &snapshot->manifest->id;
}

const char *layerfs_snapshot_file_name(const struct layerfs_snapshot *snapshot, size_t index)
{
	return index < snapshot->files.count ? snapshot->files.items[index]->path : NULL;
}

static const struct manifest_entry *find_file(const struct layerfs_snapshot *snapshot,
					      const char *file, struct layerfs_error *err)
{
	const struct manifest_entry *entry = manifest_find(snapshot->manifest, file);

	if (entry && !entry->is_directory)
		return entry;
	error_format(err, -ENOENT, 0, "snapshot %s has no file '%s'",
		     id_hex(&snapshot->manifest->id).text, file);
	return NULL;
}

int layerfs_snapshot_file_size(const struct layerfs_snapshot *snapshot, const char *file,
			       uint64_t *size, struct layerfs_error *err)
{
	const struct manifest_entry *entry = find_file(snapshot, file, err);

	if (!entry)
		return -ENOENT;
	*size = entry->length;
	return 0;
}

int snapshot_stack(struct layerfs_snapshot *snapshot, const char *file, const struct stack **stack,
		   struct layerfs_error *err)
{
	const struct manifest_entry *entry = find_file(snapshot, file, err);
	LOCK_SCOPE(&snapshot->lock);
	struct stack **slot;
	int ret;

	if (!entry)
		return -ENOENT;
	slot = &snapshot->stacks[entry - snapshot->manifest->entries];
	ret = *slot ? 0 : stack_open(snapshot->store, entry, slot, BLOB_WAIT, err);
	if (ret == 0)
		*stack = *slot;
	return ret;
}

static int borrow_reader(struct layerfs_snapshot *snapshot, struct reader **reader,
			 struct layerfs_error *err)
{
	LOCK_SCOPE(&snapshot->lock);

	if (snapshot->idle_readers.count == 0)
		return reader_new(BLOB_WAIT, reader, err);
	*reader = snapshot->idle_readers.items[--snapshot->idle_readers.count];
	return 0;
}

static void return_reader(struct layerfs_snapshot *snapshot, struct reader *reader)
{
	LOCK_SCOPE(&snapshot->lock);

	if (array_push(&snapshot->idle_readers, reader) < 0)
		reader_free(reader);
}

int layerfs_snapshot_read(struct layerfs_snapshot *snapshot, const char *file, void *buf,
			  size_t len, uint64_t offset, struct layerfs_error *err)
{
	const struct stack *stack;
	struct reader *reader = NULL;
	int ret = snapshot_stack(snapshot, file, &stack, err);

	if (ret == 0)
		ret = borrow_reader(snapshot, &reader, err);
	if (ret != 0)
		return ret;
	ret = reader_read(reader, stack, buf, len, offset, err);
	return_reader(snapshot, reader);
	return ret;
}

#include "layers/mounted.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include "layers/clone/disk_capture.h"
#include "layers/records/confidential.h"
#include "layers/records/image_record.h"
#include "layers/store/node_key.h"
#include "support/mount_table.h"
#include "support/proc.h"

/* The ID that follows @folder in @path. */
static bool path_names(const char *path, const char *folder, struct layerfs_id *id)
{
	for (const char *at = path; (at = strstr(at, folder)); at++)
		if (hex_decode(id->bytes, at + strlen(folder), sizeof(id->bytes)))
			return true;
	return false;
}

static bool holds(const struct layerfs_store *store, const struct layerfs_id *snapshot,
		  const struct mounted_file *file)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(image_record_destroy) struct image_record images = { 0 };
	struct layerfs_id named;
	bool found = false;

	if (manifest_load(store, snapshot, &manifest, NULL) < 0)
		return false;
	for (size_t i = 0; i < manifest->entry_count; i++) {
		const struct manifest_entry *entry = &manifest->entries[i];
		const struct node_key key =
			key_of_stack(entry->layers, entry->layer_count, entry->length);

		found |= !entry->is_directory && key_inode(&key) == file->inode;
	}
	if (path_names(file->path, "/layers/", &named))
		for (size_t i = 0; i < manifest->layer_count; i++)
			found |= id_equal(&manifest->layers[i], &named);
	if (path_names(file->path, "/images/", &named) &&
	    image_record_load(&images, store, manifest, NULL) == 0)
		for (size_t i = 0; i < images.trees.count; i++)
			found |= id_equal(&images.trees.items[i].id, &named);
	return found;
}

/* Of those that hold it, the first had it from nowhere else. Returns 1 if there is any. */
static int find_oldest_holder(const struct layerfs_store *store, const struct mounted_file *file,
			      struct layerfs_id *snapshot, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list all = { 0 };
	uint64_t oldest_us = UINT64_MAX;
	int ret = store_list(store, AREA_SNAPSHOTS, &all, err);

	for (size_t i = 0; ret == 0 && i < all.count; i++) {
		CLEANUP(provenance_free) struct provenance record = { 0 };

		if (!holds(store, &all.items[i], file))
			continue;
		provenance_load(store, &all.items[i], NULL, &record, NULL);
		if (record.lineage.created_us < oldest_us) {
			oldest_us = record.lineage.created_us;
			*snapshot = all.items[i];
		}
	}
	return ret ?: oldest_us != UINT64_MAX;
}

/* Returns 1 if there is one. */
static int find_snapshot(struct layerfs_store *store, const struct mounted_file *file,
			 struct layerfs_id *snapshot, struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *clone = NULL;
	CLEANUP(freep) char *disk = NULL;

	if (path_names(file->path, "/snapshots/", snapshot) &&
	    store_has(store, AREA_SNAPSHOTS, snapshot))
		return 1;
	if (clone_find_disk(store, file->inode, &clone, &disk, NULL) < 0)
		return find_oldest_holder(store, file, snapshot, err);
	*snapshot = clone->head.snapshot;
	return 1;
}

int mounted_file_note(struct draft *draft, struct layerfs_store *store,
		      const struct mounted_file *file, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *other = NULL;
	struct layerfs_id snapshot;
	int ret;

	/* A tenant may read a mount, and not the store behind it. */
	if (strcmp(file->store, store->path) != 0 &&
	    store_open(file->store, false, &other, NULL) < 0)
		return 0;
	ret = find_snapshot(other ?: store, file, &snapshot, err);
	if (ret <= 0)
		return ret;
	if (other && is_confidential(other, &snapshot))
		draft_set_confidential(draft);
	return draft_note_source(draft, &snapshot, err);
}

int mounted_path_note(struct draft *draft, struct layerfs_store *store, const char *path,
		      struct layerfs_error *err)
{
	CLEANUP(closep)
	int fd = open(strcmp(path, "-") == 0 ? descriptor_link(STDIN_FILENO).text : path,
		      O_PATH | O_CLOEXEC);
	CLEANUP(freep) char *served = NULL;
	char resolved[PATH_MAX];
	struct statfs fs;
	struct stat st;

	if (fd < 0 || fstatfs(fd, &fs) < 0 || fs.f_type != FUSE_SUPER_MAGIC || fstat(fd, &st) < 0 ||
	    mount_table_store(st.st_dev, &served) < 0 || descriptor_path(fd, resolved) < 0)
		return 0;
	return mounted_file_note(draft, store,
				 &(struct mounted_file){ served, st.st_ino, resolved }, err);
}

/*
 * Usage: capture_disk INODE TAG [PATH]    captures an open disk of a clone, as for a running VM
 *        capture_disk --restore SNAPSHOT [NAME]    holds a clone until standard input ends
 */
#include "layers/clone/disk_capture.h"

static int capture(struct layerfs_store *store, const char *inode, const char *tag,
		   const char *path, struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *clone = NULL;
	CLEANUP(clone_capture_freep) struct clone_capture *capture = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(draft_freep) struct draft *draft = NULL;
	CLEANUP(freep) char *disk = NULL;
	int ret = clone_find_disk(store, strtoull(inode, NULL, 10), &clone, &disk, err);

	if (ret == 0)
		ret = clone_capture_begin(clone, &capture, err);
	if (ret == 0)
		ret = clone_capture_freeze(capture, err) ?: draft_begin(store, NULL, &draft, err);
	if (ret == 0)
		ret = clone_capture_add(capture, disk, draft, path ? path : disk, err);
	if (ret == 0)
		ret = draft_commit(draft, tag, &snapshot, err);
	if (ret == 0)
		clone_capture_settle(capture, snapshot);
	return ret;
}

static int restore(struct layerfs_store *store, const char *tag, const char *name,
		   struct layerfs_error *err)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(clone_closep) struct clone *clone = NULL;
	int ret = layerfs_snapshot_open(store, tag, &snapshot, err);

	if (ret == 0)
		ret = name ? clone_open(store, name, &clone, err)
			   : clone_create(snapshot, NULL, 0, &clone, err);
	if (ret == 0)
		ret = clone_claim(clone, err) ?: clone_check_unchanged(clone, snapshot, err);
	if (ret != 0)
		return ret;
	layerfs_snapshot_close(TAKE_PTR(snapshot));
	puts(clone->name);
	fflush(stdout);
	getchar();
	return 0;
}

int main(int argc, char **argv)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	struct layerfs_error err;
	int ret;

	if (argc < 3)
		return 2;
	ret = layerfs_store_open(NULL, &store, &err);
	if (ret == 0)
		ret = strcmp(argv[1], "--restore") == 0
			      ? restore(store, argv[2], argv[3], &err)
			      : capture(store, argv[1], argv[2], argv[3], &err);
	if (ret < 0)
		fprintf(stderr, "%s\n", err.message);
	return ret < 0;
}

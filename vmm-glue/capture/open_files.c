#include "vmm-glue/capture/open_files.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

#include "layers/mounted.h"
#include "support/io.h"
#include "support/proc.h"

static int note(const struct guest_ram *ram, struct layerfs_store *store, struct draft *draft,
		int dir_fd, const char *number, struct layerfs_error *err)
{
	const struct known_mount *mount = NULL;
	char path[PATH_MAX] = "";
	struct statx st;

	/* The question does not reach a daemon, which may hang. */
	if (statx(dir_fd, number, AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &st) == 0)
		mount = mounts_lookup(&ram->mounts, makedev(st.stx_dev_major, st.stx_dev_minor));
	/* The memory's own snapshot is known, and to find that of a layer takes long. */
	if (!mount || !S_ISREG(st.stx_mode) || st.stx_ino == ram->parent.file.inode ||
	    readlinkat(dir_fd, number, path, sizeof(path) - 1) < 0 ||
	    path_ends_with(path, "flat") || path_ends_with(path, "pages"))
		return 0;
	return mounted_file_note(draft, store,
				 &(struct mounted_file){ mount->store, st.stx_ino, path }, err);
}

int open_files_note(const struct guest_ram *ram, struct layerfs_store *store, struct draft *draft,
		    struct layerfs_error *err)
{
	CLEANUP(closedirp) DIR *dir = open_directory(AT_FDCWD, proc_path(ram->pid, "fd").text);
	struct dirent *entry;
	int ret = 0;

	/* A process whose regions must be named may hold other guests. */
	if (ram->given.count > 0 && !ram->is_reported)
		return 0;
	while (ret == 0 && dir && next_entry(dir, &entry) > 0)
		ret = note(ram, store, draft, dirfd(dir), entry->d_name, err);
	return ret;
}

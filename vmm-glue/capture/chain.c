#include "vmm-glue/capture/chain.h"

#include <sys/pidfd.h>

#include "layers/read/diff.h"
#include "layers/records/last_capture.h"
#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"
#include "verify/sha256.h"

/* From Linux 6.9 on, no two processes of one boot have the same. Start times are only in ticks. */
static uint64_t pidfd_inode(pid_t pid)
{
	CLEANUP(closep) int fd = pidfd_open(pid, 0);
	struct stat st;

	return fd >= 0 && fstat(fd, &st) == 0 ? st.st_ino : 0;
}

/* A new process under an old number, or a new guest in an old process, has another key. */
void chain_begin(struct chain *chain, const struct guest_ram *ram)
{
	const uint64_t process[] = { (uint64_t)ram->pid, process_start_time(ram->pid),
				     pidfd_inode(ram->pid), ram->parent.file.inode, ram->length };
	CLEANUP(freep) char *boot = NULL;
	struct sha256_stream hash;

	sha256_begin(&hash);
	if (read_whole_file(AT_FDCWD, "/proc/sys/kernel/random/boot_id", KIB, &boot, NULL) == 0)
		sha256_add(&hash, boot, strlen(boot));
	sha256_add(&hash, process, sizeof(process));
	sha256_add(&hash, ram->regions.items, ram->regions.count * sizeof(*ram->regions.items));
	sha256_end(&hash, chain->key.bytes);
}

static int note_difference(void *pages, uint64_t page, uint64_t count)
{
	return page_set_add(pages, page, count);
}

static int compare_with_mapped(struct chain *chain, const struct guest_ram *ram,
			       struct layerfs_error *err)
{
	const struct stack *parent = NULL, *mapped = &(struct stack){ 0 };
	const char *name = guest_ram_file_name(ram);
	int ret = snapshot_stack(chain->snapshot, name, &parent, err);

	if (ret == 0 && parent->length != ram->length)
		return error_set(err, -EINVAL, "its '%s' has %s, and the guest's %s", name,
				 size_text(parent->length).text, size_text(ram->length).text);
	if (ret == 0 && guest_ram_parent(ram))
		ret = snapshot_stack(ram->parent.snapshot, name, &mapped, err);
	if (ret == 0)
		ret = stack_diff(parent, mapped, note_difference, &chain->differing, BLOB_WAIT,
				 err);
	/* The mount is the same, and so is whom it shows the result to. */
	chain->file = ram->parent.file;
	chain->file.id = *layerfs_snapshot_id(chain->snapshot);
	chain->file.name = name;
	chain->stack = parent;
	return ret == -ENOMEM ? error_no_memory(err) : ret;
}

static void chain_break(struct chain *chain)
{
	layerfs_snapshot_close(TAKE_PTR(chain->snapshot));
	chain->differing.count = 0;
}

int chain_open(struct chain *chain, struct layerfs_store *store, const struct guest_ram *ram,
	       const char *parent, struct layerfs_error *err)
{
	struct layerfs_id last;
	int ret;

	chain_begin(chain, ram);
	if (parent) {
		ret = layerfs_snapshot_open(store, parent, &chain->snapshot, err);
		if (ret == 0 && (ret = compare_with_mapped(chain, ram, err)) < 0)
			return error_context(err, ret, "cannot build on %s", parent);
		return ret;
	}
	if (last_capture_find(store, &chain->key, &last) &&
	    snapshot_open_id(store, &last, &chain->snapshot, NULL) == 0 &&
	    compare_with_mapped(chain, ram, NULL) < 0)
		chain_break(chain);
	return 0;
}

void chain_close(struct chain *chain)
{
	chain_break(chain);
	free(chain->differing.items);
}

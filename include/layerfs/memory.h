/*
 * Guest RAM from a snapshot: map it, capture what changed, reset it, give it back. Needs no KVM.
 *
 * The memory is private to the process, readable and writable, and shares every page that it has
 * not written with all other snapshots on the same layers. As with any mapped file, touching a
 * page that fails its check raises SIGBUS.
 *
 * The calls are thread-safe. Those marked "Paused" need everything that touches the memory (vCPUs,
 * device I/O) to stand still until they return. Where they replace pages, what mprotect(), mlock()
 * or madvise() had set on those pages is lost.
 *
 * A VMM's own memslots stay valid across all calls. With an in-kernel irqchip it should turn HLT
 * exits off, for the reason that LAYERFS_VM_HALT_EXITS gives in <layerfs/kvm.h>.
 *
 * A capture needs write access to the mount's store, and fails through a mount with --trust, which
 * will not serve the unsigned result. Unless writes are tracked it reads /proc/self/pagemap; a
 * process that has changed its user without exec must first call prctl(PR_SET_DUMPABLE, 1).
 */
#ifndef LAYERFS_MEMORY_H
#define LAYERFS_MEMORY_H

#include <layerfs/store.h>

struct layerfs_memory;
/* A capture between its two steps. */
struct layerfs_capture;

enum layerfs_map_flags {
	/*
	 * Let KSM merge the written pages with equal ones of other processes. A guest can then
	 * learn from the time of a write whether another guest holds a page that it has guessed.
	 */
	LAYERFS_MAP_MERGEABLE = 1 << 0,
};

struct layerfs_map_options {
	uint64_t flags;	   /* enum layerfs_map_flags */
	uint64_t max_size; /* refuse a larger file; 0 for the store's limit */
	/*
	 * The most kernel mappings to compose the memory from; 0 for the default. Past it, the most
	 * fragmented ranges are shared only with clones of the same snapshot.
	 */
	uint64_t max_mappings;
	struct layerfs_compression compression; /* of captures */
	uint64_t reserved[8];
};

/**
 * layerfs_memory_map() - Map a snapshot's file, and make that snapshot the current one
 * @path: a snapshot's file under a mount, like "MNT/tags/warm/memory". A tag is resolved once. The
 *        mount names the store that captures go to.
 * @options: may be NULL
 *
 * gc leaves the current snapshot alone, whatever becomes of its tags.
 *
 * Return: 0, -EINVAL if @path is not a snapshot's file, -EFBIG past max_size, or another negative
 * errno.
 */
LAYERFS_API int layerfs_memory_map(const char *path, const struct layerfs_map_options *options,
				   struct layerfs_memory **memory, struct layerfs_error *error);

/**
 * layerfs_memory_create() - Map @size bytes of zeros, for a VM that boots cold
 * @mount: the root of a mount
 *
 * There is no current snapshot until the first capture, which stores a base named "memory".
 */
LAYERFS_API int layerfs_memory_create(const char *mount, size_t size,
				      const struct layerfs_map_options *options,
				      struct layerfs_memory **memory, struct layerfs_error *error);

/* @memory may be NULL. A capture that was begun must have been committed or aborted. */
LAYERFS_API void layerfs_memory_unmap(struct layerfs_memory *memory);

/* Aligned to 2 MiB, and stable until unmap. */
LAYERFS_API void *layerfs_memory_address(const struct layerfs_memory *memory);
/* The file's length, which need not be whole pages. */
LAYERFS_API size_t layerfs_memory_size(const struct layerfs_memory *memory);

/* The ID of the current snapshot. -ENOENT if there is none yet. */
LAYERFS_API int layerfs_memory_snapshot(struct layerfs_memory *memory, struct layerfs_id *id,
					struct layerfs_error *error);
/* Opens another file of the current snapshot for reading. The caller closes @fd. */
LAYERFS_API int layerfs_memory_open_file(struct layerfs_memory *memory, const char *name, int *fd,
					 struct layerfs_error *error);

/**
 * layerfs_memory_capture() - Store what changed as a snapshot, durably, and make that current
 * @tag: moved to the new snapshot; may be NULL
 * @id: may be NULL
 *
 * Paused. The snapshot holds this one file, under the name that it was mapped by: no other file of
 * the parent rides along. The pages that were written are released, and come from the new snapshot
 * from now on. After a failure the memory, the current snapshot and @tag are as they were.
 */
LAYERFS_API int layerfs_memory_capture(struct layerfs_memory *memory, const char *tag,
				       struct layerfs_id *id, struct layerfs_error *error);

/**
 * layerfs_capture_begin() - Copy what changed, so that the VM can run while it is stored
 *
 * Paused. The copy replaces the written pages, so one that is dropped from here on, as by
 * MADV_DONTNEED, reads as it was captured. Until @capture is committed or aborted, calls that
 * capture, reset, restore, trim or track the memory fail with -EBUSY.
 *
 * Clones do not share the copy, which goes with the next capture, reset, restore or trim. If the
 * pages are too scattered to map it (by default, past some 18,000 runs), this call stores them
 * itself, and the pause is as long as in one step.
 */
LAYERFS_API int layerfs_capture_begin(struct layerfs_memory *memory,
				      struct layerfs_capture **capture,
				      struct layerfs_error *error);
/* Gives the snapshot a further file, such as device state. @bytes are copied. */
LAYERFS_API int layerfs_capture_add(struct layerfs_capture *capture, const char *name,
				    const void *bytes, size_t len, struct layerfs_error *error);

/**
 * layerfs_capture_commit() - Store a capture, durably, and make it the current snapshot
 * @capture: freed, whatever the result
 * @tag: may be NULL
 * @id: may be NULL
 *
 * The VM may be running. After a failure the next capture takes these pages too.
 */
LAYERFS_API int layerfs_capture_commit(struct layerfs_capture *capture, const char *tag,
				       struct layerfs_id *id, struct layerfs_error *error);
/* Frees @capture, which may be NULL. The next capture takes its pages. */
LAYERFS_API void layerfs_capture_abort(struct layerfs_capture *capture);

/* Paused. Back to the current snapshot, or to zeros if there is none. */
LAYERFS_API int layerfs_memory_reset(struct layerfs_memory *memory, struct layerfs_error *error);

/**
 * layerfs_memory_restore() - Switch to another snapshot's file, and make that snapshot current
 *
 * Paused. Touches only the pages that were written or that differ between the two.
 *
 * Return: 0, -EINVAL if the sizes differ, or another negative errno. A @path that is refused leaves
 * the memory as it was.
 */
LAYERFS_API int layerfs_memory_restore(struct layerfs_memory *memory, const char *path,
				       struct layerfs_error *error);

/* Paused. Capture, then give the RAM back. The next access faults it in again. */
LAYERFS_API int layerfs_memory_park(struct layerfs_memory *memory, const char *tag,
				    struct layerfs_error *error);

/* A further file of a snapshot. */
struct layerfs_capture_file {
	const char *name;
	const void *bytes;
	size_t len;
};

enum layerfs_capture_flags {
	LAYERFS_CAPTURE_PARK = 1 << 0, /* then give the RAM back */
};

struct layerfs_capture_options {
	uint64_t flags; /* enum layerfs_capture_flags */
	const struct layerfs_capture_file *files;
	size_t file_count;
	uint64_t reserved[8];
};

/* Paused. layerfs_memory_capture() or layerfs_memory_park(), with further files. */
LAYERFS_API int layerfs_memory_capture_with(struct layerfs_memory *memory, const char *tag,
					    const struct layerfs_capture_options *options,
					    struct layerfs_id *id, struct layerfs_error *error);

/**
 * layerfs_memory_trim() - Give back the pages that were not written since the last capture began
 *
 * Paused; no byte changes. Capture in two steps, let the VM run, then trim: its cold memory is then
 * on disk alone. Unless writes are tracked, the pause includes comparing the private pages.
 *
 * Like a park, it also takes the deltas out of the page cache, but for pages that another VM maps.
 * The base stays there for the next clone, unless this VM made it.
 */
LAYERFS_API int layerfs_memory_trim(struct layerfs_memory *memory, struct layerfs_error *error);

/**
 * layerfs_memory_discard() - Give back a balloon's pages
 * @offset: a multiple of LAYERFS_PAGE_SIZE, as is @len unless the range ends the memory
 *
 * They read as zeros, also in the next snapshot. The VM may be running.
 *
 * Each costs up to two mappings. Once those are spent, a discard writes zeros and frees nothing,
 * until the next trim or capture in one step.
 */
LAYERFS_API int layerfs_memory_discard(struct layerfs_memory *memory, size_t offset, size_t len,
				       struct layerfs_error *error);

/* Calls layerfs_memory_mark() for the writes not yet marked, and no other call on the memory. */
typedef int (*layerfs_collect_fn)(void *context, struct layerfs_error *error);

/**
 * layerfs_memory_track() - Take the caller's word for what changes, instead of asking the kernel
 * @collect: called before each capture, reset, restore and trim; NULL ends the tracking
 *
 * Paused. From now on every change but a discard must be marked. In return those calls cost what
 * was written, whatever the size, and a reset copies pages back instead of dropping them.
 *
 * Return: 0, -EBUSY if another @collect or @context tracks the memory, or another negative errno.
 */
LAYERFS_API int layerfs_memory_track(struct layerfs_memory *memory, layerfs_collect_fn collect,
				     void *context, struct layerfs_error *error);
/* Notes a write to tracked memory. Takes no lock. Bytes past the end are ignored. */
LAYERFS_API void layerfs_memory_mark(struct layerfs_memory *memory, size_t offset, size_t len);

/**
 * layerfs_memory_check() - Read a range in, without the risk of SIGBUS
 * @bad_offset: set to the first page that cannot be read; may be NULL
 *
 * Return: 0, -EBADMSG with a message that names the page and its layer, or another negative errno.
 */
LAYERFS_API int layerfs_memory_check(struct layerfs_memory *memory, size_t offset, size_t len,
				     size_t *bad_offset, struct layerfs_error *error);

struct layerfs_usage {
	uint64_t shared_bytes;	/* resident pages of the snapshot, in each VM that touched them */
	uint64_t private_bytes; /* resident pages that were written */
	uint64_t swapped_bytes;
	/* Both resident kinds, each page divided among its users. Over a host: each page once. */
	uint64_t proportional_bytes;
	uint64_t memories; /* how many were counted */
	uint64_t reserved[7];
};

LAYERFS_API int layerfs_memory_usage(struct layerfs_memory *memory, struct layerfs_usage *usage,
				     struct layerfs_error *error);
/* The sum over all private mappings of @mount's snapshots, in every process that we may inspect. */
LAYERFS_API int layerfs_host_usage(const char *mount, struct layerfs_usage *usage,
				   struct layerfs_error *error);

#endif

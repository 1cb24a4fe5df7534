#include "vmm-glue/compose/compose.h"

#include "support/error.h"
#include "vmm-glue/compose/kernel.h"

static uint64_t address_of(const struct composition *composition, uint64_t page)
{
	return composition->origin + page * PAGE_BYTES;
}

static int issue(const struct composition *composition, struct system_call call)
{
	const uint64_t *with = call.arguments;

	if (composition->calls)
		return array_push(composition->calls, call);
	if (syscall((long)call.number, with[0], with[1], with[2], with[3], with[4], with[5]) == -1)
		return negative_errno();
	return 0;
}

/* Maps zeros if @fd is -1. */
static int map_piece(const struct composition *composition, const struct segment *piece, int fd,
		     int placement)
{
	const int flags =
		composition->flags | MAP_PRIVATE | placement | (fd < 0 ? MAP_ANONYMOUS : 0);
	const uint64_t address = address_of(composition, piece->page),
		       len = piece->count * PAGE_BYTES;
	unsigned advice = composition->advice;
	int ret = issue(composition,
			(struct system_call){ SYS_mmap,
					      { address, len, (uint64_t)composition->prot,
						(uint64_t)flags, (uint64_t)fd,
						fd < 0 ? 0 : piece->source_page * PAGE_BYTES } });

	/* Else one write makes 512 pages private. */
	if (fd < 0)
		advice = (advice & ~(1U << MADV_HUGEPAGE)) | 1U << MADV_NOHUGEPAGE;
	else if (composition->under_kvm && !(advice & 1U << MADV_SEQUENTIAL))
		advice |= 1U << MADV_RANDOM;
	/* It fails only where the kernel lacks the feature. */
	for (; ret == 0 && advice; advice &= advice - 1)
		issue(composition,
		      (struct system_call){ SYS_madvise,
					    { address, len, (uint64_t)__builtin_ctz(advice) } });
	return ret;
}

int compose_zeros(const struct composition *composition, struct page_range range)
{
	const struct segment piece = { .page = range.page, .count = range.count };

	return map_piece(composition, &piece, -1, MAP_FIXED);
}

static int mapping_failed(const struct composition *composition, int code,
			  struct layerfs_error *err)
{
	return error_cause(err, code, "cannot map %s%s",
			   composition->file ? composition->file->path : "guest memory",
			   code == -ENOMEM ? " (is vm.max_map_count too low?)" : "");
}

/* Maps @pieces in their order, and opens a layer's file again whenever the source changes. */
static int map_pieces(const struct composition *composition, const segment_list *pieces,
		      struct layerfs_error *err)
{
	CLEANUP(closep) int layer_fd = -1;
	uint32_t open_source = SOURCE_ZERO;

	for (size_t i = 0; i < pieces->count; i++) {
		const struct segment *piece = &pieces->items[i];
		int fd = piece->source == SOURCE_FLAT ? composition->file->fd : -1;
		int ret;

		if (composition->fds && piece->source != SOURCE_ZERO) {
			fd = composition->fds[piece->source];
		} else if (piece->source >= SOURCE_FIRST_LAYER && piece->source != open_source) {
			const char *path = composition->plan->sources.items[piece->source].path;

			closep(&layer_fd);
			layer_fd = mount_open(composition->file->mount, path, 0);
			if (layer_fd < 0)
				return error_cause(err, layer_fd, "cannot open %s/%s",
						   composition->file->mount, path);
			open_source = piece->source;
		}
		if (piece->source >= SOURCE_FIRST_LAYER && !composition->fds)
			fd = layer_fd;
		ret = map_piece(composition, piece, fd, MAP_FIXED);
		if (ret < 0)
			return mapping_failed(composition, ret, err);
	}
	return 0;
}

/*
 * The bottom layer's pieces that lie at their own offsets go to @below, as one piece across the
 * others. That halves the calls.
 */
static int list_pieces(const struct composition *composition, const struct page_range *range,
		       segment_list *below, segment_list *above)
{
	struct segment span = { 0 };

	FOR_EACH_PIECE (piece, composition->plan, range) {
		bool in_place = !composition->piecewise && piece.source_page == piece.page;

		if (in_place && span.count && piece.source == span.source)
			span.count = segment_end(&piece) - span.page;
		else if (in_place && !span.count &&
			 plan_source_is_bottom(composition->plan, piece.source))
			span = piece;
		else if (array_push(above, piece) < 0)
			return -ENOMEM;
	}
	return span.count ? array_push(below, span) : 0;
}

static int by_source(const void *left, const void *right)
{
	const struct segment *a = left, *b = right;

	if (a->source != b->source)
		return a->source < b->source ? -1 : 1;
	return (a->page > b->page) - (a->page < b->page);
}

int compose_pages(const struct composition *composition, const page_set *pages,
		  struct layerfs_error *err)
{
	CLEANUP(array_freep) segment_list below = { 0 };
	CLEANUP(array_freep) segment_list above = { 0 };
	int ret;

	for (size_t i = 0; i < pages->count; i++)
		if (list_pieces(composition, &pages->items[i], &below, &above) < 0)
			return error_no_memory(err);
	array_sort(above.items, above.count, sizeof(*above.items), by_source);
	ret = map_pieces(composition, &below, err);
	return ret < 0 ? ret : map_pieces(composition, &above, err);
}

int compose_range(const struct composition *composition, struct page_range range,
		  struct layerfs_error *err)
{
	return compose_pages(composition, &SINGLE_RUN(range), err);
}

int compose_flat(const struct composition *composition, struct page_range range,
		 struct layerfs_error *err)
{
	const struct segment all = { range.page, range.count, range.page, SOURCE_FLAT };
	int fd = composition->file ? composition->file->fd : -1;
	int ret = map_piece(composition, &all, fd, MAP_FIXED);

	/* Out of mappings, the kernel refuses even one that would replace thousands. */
	if (ret == -ENOMEM && kernel_munmap(pointer_to(address_of(composition, range.page)),
					    range.count * PAGE_BYTES) == 0)
		ret = map_piece(composition, &all, fd, MAP_FIXED_NOREPLACE);
	return ret < 0 ? mapping_failed(composition, ret, err) : 0;
}

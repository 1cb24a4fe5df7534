#include "vmm-glue/process/changes.h"

#include "support/error.h"
#include "support/vmas.h"
#include "vmm-glue/process/pages.h"

struct search {
	const struct mapped_pages *target;
	struct changes *changes;
	uint64_t next_page;
	page_set borrowed; /* foreign and not anonymous: it may hold anything, private or not */
	page_set ballooned;
};

static bool is_anonymous(const struct vma *vma)
{
	return !vma->shared && vma->inode == 0;
}

/* @vma has page @vma_page of its file where the snapshot has the start of @piece. */
static bool gives_piece(const struct mapped_pages *target, const struct vma *vma, uint64_t vma_page,
			const struct segment *piece)
{
	const struct snapshot_file *file = target->file;

	if (is_anonymous(vma))
		return piece->source == SOURCE_ZERO;
	if (vma->shared || !file || vma->device != file->device)
		return false;
	if (vma->inode == file->inode && vma_page == piece->page)
		return true;
	return piece->source >= SOURCE_FIRST_LAYER && vma_page == piece->source_page &&
	       path_ends_with(vma->path, target->plan->sources.items[piece->source].path);
}

static int sort_vma(void *context, const struct vma *vma, struct layerfs_error *err)
{
	struct search *search = context;
	const struct mapped_pages *target = search->target;
	const struct page_range range = { target->page +
						  (vma->start - target->address) / PAGE_BYTES,
					  (vma->end - vma->start) / PAGE_BYTES };
	page_set *strays = is_anonymous(vma) ? &search->ballooned : &search->borrowed;

	search->changes->mappings++;
	if (page_set_add(&search->changes->unmapped, search->next_page,
			 range.page - search->next_page) < 0)
		return error_no_memory(err);
	search->next_page = range_end(&range);

	FOR_EACH_PIECE (piece, target->plan, &range) {
		uint64_t vma_page = vma->offset / PAGE_BYTES + (piece.page - range.page);

		if (!gives_piece(target, vma, vma_page, &piece) &&
		    page_set_add(strays, piece.page, piece.count) < 0)
			return error_no_memory(err);
	}
	return 0;
}

/* The page of zeros shows where anonymous memory was only read, but also where KSM put it. */
static int note_zero_pages(struct changes *changes, const struct plan *plan, page_set *zero_pages)
{
	CLEANUP(array_freep) page_set expected = { 0 };

	if (zero_pages->count == 0)
		return 0;
	if (plan_zeros(plan, &expected) < 0 || page_set_subtract(zero_pages, &expected) < 0)
		return -ENOMEM;
	return page_set_unite(&changes->zeroed, zero_pages);
}

static int search_range(struct search *search, struct layerfs_error *err)
{
	CLEANUP(array_freep) page_set zero_pages = { 0 };
	const struct mapped_pages *target = search->target;
	struct changes *changes = search->changes;
	int ret;

	ret = process_each_vma(target->pid, target->address,
			       target->address + target->count * PAGE_BYTES, sort_vma, search, err);
	if (ret == 0)
		ret = process_private_pages(target->pid, target->address, target->page,
					    target->count, &changes->written, &zero_pages, err);
	if (ret < 0)
		return ret;

	if (page_set_add(&changes->unmapped, search->next_page,
			 target->page + target->count - search->next_page) < 0 ||
	    note_zero_pages(changes, target->plan, &zero_pages) < 0 ||
	    page_set_unite(&changes->written, &search->borrowed) < 0 ||
	    page_set_unite(&changes->zeroed, &search->ballooned) < 0 ||
	    page_set_subtract(&changes->zeroed, &changes->written) < 0 ||
	    page_set_unite(&changes->foreign, &search->borrowed) < 0 ||
	    page_set_unite(&changes->foreign, &search->ballooned) < 0)
		return error_no_memory(err);
	return 0;
}

int changes_find(const struct mapped_pages *target, struct changes *changes,
		 struct layerfs_error *err)
{
	struct search search = { .target = target, .changes = changes, .next_page = target->page };
	int ret = search_range(&search, err);

	free(search.borrowed.items);
	free(search.ballooned.items);
	return ret;
}

void changes_free(struct changes *changes)
{
	free(changes->written.items);
	free(changes->zeroed.items);
	free(changes->foreign.items);
	free(changes->unmapped.items);
	*changes = (struct changes){ 0 };
}

int changes_to_runs(const struct changes *changes, run_list *runs)
{
	const page_set *written = &changes->written, *zeroed = &changes->zeroed;

	for (size_t w = 0, z = 0; w < written->count || z < zeroed->count;) {
		bool zero = w == written->count ||
			    (z < zeroed->count && zeroed->items[z].page < written->items[w].page);
		const struct page_range *next = zero ? &zeroed->items[z++] : &written->items[w++];

		if (array_push(runs, (struct source_run){ next->page, next->count, zero }) < 0)
			return -ENOMEM;
	}
	return 0;
}

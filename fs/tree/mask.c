#include "fs/tree/mask.h"

#include <search.h>
#include <xxhash.h>

#include "support/bytes.h"

#define WORD_BITS ((uint64_t)64)

struct mask {
	struct layerfs_id layer;
	uint64_t hidden_pages;
	uint32_t number;  /* 0 until it is asked for */
	uint64_t shown[]; /* a bit for each data page */
};

struct masks {
	struct layerfs_store *store;
	struct tenant *tenant;
	pthread_mutex_t lock;
	void *by_layer;
	size_t seen;	 /* of the tenant's snapshots */
	id_list pending; /* those that are not in the masks yet */
	bool has_damage; /* in one of these, whose pages are so unknown */
};

struct masks *masks_new(struct layerfs_store *store, struct tenant *tenant)
{
	struct masks *masks = malloc(sizeof(*masks));

	if (masks)
		*masks = (struct masks){ store, tenant, .lock = PTHREAD_MUTEX_INITIALIZER };
	return masks;
}

static size_t bitmap_bytes(const struct layer *layer)
{
	return div_round_up(layer->index.data_pages, WORD_BITS) * sizeof(uint64_t);
}

/* NULL without memory. */
static struct mask *mask_of(struct masks *masks, const struct layer *layer)
{
	struct mask **found = tfind(&layer->id, &masks->by_layer, id_compare);
	struct mask *mask = found ? *found : calloc(1, sizeof(*mask) + bitmap_bytes(layer));

	if (found || !mask)
		return mask;
	mask->layer = layer->id;
	mask->hidden_pages = layer->index.data_pages;
	if (tsearch(mask, &masks->by_layer, id_compare))
		return mask;
	free(mask);
	return NULL;
}

static void show(struct mask *mask, uint64_t page, uint64_t end)
{
	for (uint64_t count; page < end; page += count) {
		uint64_t *word = &mask->shown[page / WORD_BITS], added;

		count = MIN(end - page, WORD_BITS - page % WORD_BITS);
		added = (UINT64_MAX >> (WORD_BITS - count) << page % WORD_BITS) & ~*word;
		*word |= added;
		mask->hidden_pages -= (uint64_t)__builtin_popcountll(added);
		if (added)
			mask->number = 0;
	}
}

static int add_file(struct masks *masks, const struct manifest_entry *file,
		    const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(stack_freep) struct stack *stack = NULL;
	int ret = stack_open(masks->store, file, &stack, mode, err);

	for (size_t i = 0; ret == 0 && i < stack->run_count; i++) {
		const struct stack_run *run = &stack->runs[i];
		struct mask *mask = mask_of(masks, stack_run_source(stack, run));

		if (!mask)
			return error_no_memory(err);
		if (run->kind != EXTENT_ZERO)
			show(mask, run->data_page, run->data_page + run->count);
	}
	return ret;
}

/* A file that is damaged does not keep the others out. */
static int add_snapshot(struct masks *masks, const struct layerfs_id *id,
			const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	int ret = manifest_load(masks->store, id, &manifest, err);

	for (size_t i = 0; manifest && (ret == 0 || is_damage(ret)) && i < manifest->entry_count;
	     i++)
		if (manifest->entries[i].layer_count > 0)
			ret = add_file(masks, &manifest->entries[i], mode, err) ?: ret;
	return ret;
}

/* Hold the lock. A snapshot that is damaged or gone stays pending, for it may come back. */
static int catch_up(struct masks *masks, const struct read_mode *mode, struct layerfs_error *err)
{
	id_list *pending = &masks->pending;
	int ret;

	if (tenant_prune(masks->tenant)) {
		tdestroy(TAKE_PTR(masks->by_layer), free);
		masks->seen = pending->count = 0;
	}
	ret = tenant_list_new(masks->tenant, &masks->seen, pending, err);
	masks->has_damage = false;
	for (size_t i = pending->count; ret == 0 && i-- > 0;) {
		ret = add_snapshot(masks, &pending->items[i], mode, err);
		masks->has_damage |= is_damage(ret);
		if (ret == 0)
			pending->items[i] = pending->items[--pending->count];
		else if (ret == -ENOENT || is_damage(ret))
			ret = 0;
	}
	return ret;
}

/* Hold the lock. */
static int current_mask(struct masks *masks, const struct layer *layer, struct mask **out,
			const struct read_mode *mode, struct layerfs_error *err)
{
	int ret = catch_up(masks, mode, err);
	struct mask *mask = mask_of(masks, layer);

	if (ret < 0 || !mask)
		return ret < 0 ? ret : error_no_memory(err);
	if (mask->number == 0 && mask->hidden_pages > 0)
		mask->number = 1 + (uint32_t)(XXH3_64bits(mask->shown, bitmap_bytes(layer)) %
					      MAX_MASK_NUMBER);
	*out = mask;
	return 0;
}

int mask_number(struct masks *masks, const struct layer *layer, uint32_t *number,
		const struct read_mode *mode, struct layerfs_error *err)
{
	struct mask *mask;
	int ret;

	LOCK_SCOPE(&masks->lock);
	ret = current_mask(masks, layer, &mask, mode, err);
	if (ret == 0)
		*number = mask->number;
	return ret;
}

static bool is_shown(const struct mask *mask, uint64_t page)
{
	return mask->shown[page / WORD_BITS] >> page % WORD_BITS & 1;
}

static int keep_shown_runs(const struct mask *mask, struct stack *view, struct layerfs_error *err)
{
	CLEANUP(array_freep) ARRAY(struct stack_run) kept = { 0 };

	view->data_pages -= mask->hidden_pages;
	for (const struct stack_run *run = view->runs; run < view->runs + view->run_count; run++) {
		for (uint64_t start = 0, end = 0; start < run->count; start = ++end) {
			struct stack_run part = *run;

			while (end < run->count && is_shown(mask, run->data_page + end))
				end++;
			part.page += start;
			part.data_page += start;
			part.count = end - start;
			if (part.count > 0 && array_push(&kept, part) < 0)
				return error_no_memory(err);
		}
	}
	free(view->runs);
	view->runs = TAKE_PTR(kept.items);
	view->run_count = kept.count;
	return 0;
}

int mask_apply(struct masks *masks, uint32_t number, struct stack *view,
	       const struct read_mode *mode, struct layerfs_error *err)
{
	LOCK_SCOPE(&masks->lock);
	struct mask *mask;
	int ret = current_mask(masks, view->layers[0], &mask, mode, err);

	if (ret < 0)
		return ret;
	/* An earlier worker gave out @number, and a VM may need a page that is now unknown. */
	if (mask->number && mask->number != number && masks->has_damage)
		return error_set(
			err, -EBADMSG,
			"layer %s: a snapshot of this mount is damaged, so the pages to show "
			"are unknown; run 'layerfs verify'",
			id_hex(&mask->layer).text);
	return keep_shown_runs(mask, view, err);
}

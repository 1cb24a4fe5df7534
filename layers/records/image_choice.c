#include "layers/records/image_choice.h"

#include "layers/read/diff.h"
#include "layers/records/image.h"
#include "layers/records/image_record.h"

#define REMEMBERED_CHOICES 256

struct claimant {
	struct layerfs_store *store;
	const struct read_mode *mode;
	struct manifest *manifest;
	struct image_record record;
	const struct image_tree *tree; /* NULL if it has no sound one */
	struct stack *stack;
	struct image *image;
};

enum outcome {
	UNDECIDED,
	HOLDER_STAYS, /* it is true, or the rival is no truer */
	RIVAL_WINS,
};

/* Whether a claim is true never changes, so a choice stands until claims come, go or get local. */
static struct {
	pthread_mutex_t lock;
	struct choice {
		struct layerfs_id question, answer;
	} of[REMEMBERED_CHOICES];
} choices = { .lock = PTHREAD_MUTEX_INITIALIZER };

static void claimant_destroy(struct claimant *claimant)
{
	image_free(claimant->image);
	stack_free(claimant->stack);
	image_record_destroy(&claimant->record);
	manifest_free(claimant->manifest);
}

static struct claimant claimant_load(struct layerfs_store *store, const struct read_mode *mode,
				     const struct layerfs_id *image,
				     const struct layerfs_id *snapshot)
{
	struct claimant claimant = { .store = store, .mode = mode };

	if (manifest_load(store, snapshot, &claimant.manifest, NULL) < 0 ||
	    image_record_load(&claimant.record, store, claimant.manifest, NULL) < 0)
		return claimant;
	for (size_t i = claimant.record.trees.count; i-- > 0;)
		if (id_equal(&claimant.record.trees.items[i].id, image))
			claimant.tree = &claimant.record.trees.items[i];
	return claimant;
}

static int claimant_open(struct claimant *claimant, struct layerfs_error *err)
{
	const struct image_tree *tree = claimant->tree;

	if (claimant->image)
		return 0;
	stack_free(TAKE_PTR(claimant->stack));
	return stack_open(claimant->store, tree->file, &claimant->stack, claimant->mode, err)
		       ?: image_new(&tree->id, tree->leaves, claimant->stack, &claimant->image,
				    err);
}

static bool has_layers(const struct layerfs_store *store, const struct layerfs_id *layers,
		       size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (!store_has(store, AREA_LAYERS, &layers[i]))
			return false;
	return true;
}

static bool is_local(const struct claimant *claimant)
{
	const struct manifest_entry *file = claimant->tree->file;

	return has_layers(claimant->store, file->layers, file->layer_count);
}

struct duel {
	struct claimant *holder, *rival;
	struct reader *reader;
	int failure; /* that proves no claim false, so the outcome is not remembered */
};

static bool block_matches(struct duel *duel, const struct claimant *claimant, uint64_t offset)
{
	struct layerfs_error err;
	int ret = image_check_block(claimant->image, duel->reader, offset / TERRAPIN_BLOCK_BYTES,
				    &err);

	if (ret < 0)
		duel->failure = ret;
	return ret > 0;
}

/* Where two files differ, at most one has the image's bytes. */
static int judge_difference(void *context, uint64_t page, uint64_t count)
{
	struct duel *duel = context;
	uint64_t start = page * PAGE_BYTES, end = (page + count) * PAGE_BYTES;

	for (uint64_t at = start - start % TERRAPIN_BLOCK_BYTES; at < end;
	     at += TERRAPIN_BLOCK_BYTES) {
		if (!block_matches(duel, duel->holder, at))
			return RIVAL_WINS;
		if (!block_matches(duel, duel->rival, at))
			return HOLDER_STAYS;
	}
	return UNDECIDED;
}

static enum outcome check_holder(struct duel *duel)
{
	for (uint64_t at = 0; at < duel->holder->stack->length; at += TERRAPIN_BLOCK_BYTES)
		if (!block_matches(duel, duel->holder, at))
			return RIVAL_WINS;
	return HOLDER_STAYS;
}

static enum outcome fight(struct duel *duel)
{
	struct layerfs_error err;
	int ret = claimant_open(duel->holder, &err);

	if (ret < 0) {
		duel->failure = ret;
		return RIVAL_WINS;
	}
	/* What is here does not wait for a rival's remote. */
	if (is_local(duel->holder) && !is_local(duel->rival))
		return check_holder(duel);
	ret = claimant_open(duel->rival, &err);
	if (ret < 0) {
		duel->failure = ret;
		return HOLDER_STAYS;
	}
	ret = stack_diff(duel->holder->stack, duel->rival->stack, judge_difference, duel,
			 duel->holder->mode, &err);
	if (ret >= 0)
		return ret == RIVAL_WINS ? RIVAL_WINS : HOLDER_STAYS;
	duel->failure = ret;
	return check_holder(duel);
}

static void swap(struct claimant *a, struct claimant *b)
{
	*a = TAKE_VALUE(*b, *a);
}

/* False if some claim could not be judged. */
static bool hold_contest(struct layerfs_store *store, const struct layerfs_id *image,
			 const id_list *snapshots, const struct read_mode *mode,
			 struct layerfs_id *winner)
{
	CLEANUP(claimant_destroy) struct claimant holder = { 0 };
	CLEANUP(reader_freep) struct reader *reader = NULL;
	bool is_final = true;

	if (reader_new(mode, &reader, NULL) < 0)
		return false;
	/* Two rounds: first those that are here, then the others. */
	for (size_t i = 0; i < 2 * snapshots->count; i++) {
		CLEANUP(claimant_destroy)
		struct claimant rival =
			claimant_load(store, mode, image, &snapshots->items[i % snapshots->count]);
		struct duel duel = { &holder, &rival, .reader = reader };

		is_final &= rival.tree != NULL;
		if (!rival.tree || is_local(&rival) != (i < snapshots->count))
			continue;
		if (!holder.tree || fight(&duel) == RIVAL_WINS)
			swap(&holder, &rival);
		is_final &= duel.failure == 0;
	}
	if (holder.tree)
		*winner = holder.manifest->id;
	return is_final;
}

/* Looks up the answer to @choice, after setting it if @is_answered. */
static bool recall(struct choice *choice, bool is_answered)
{
	LOCK_SCOPE(&choices.lock);
	struct choice *slot = &choices.of[choice->question.bytes[0] % REMEMBERED_CHOICES];

	if (is_answered)
		*slot = *choice;
	if (!id_equal(&slot->question, &choice->question))
		return false;
	*choice = *slot;
	return true;
}

static void add_claim(struct sha256_stream *question, const struct layerfs_store *store,
		      const struct layerfs_id *snapshot)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	bool is_whole = manifest_load(store, snapshot, &manifest, NULL) == 0 &&
			has_layers(store, manifest->layers, manifest->layer_count);

	sha256_add(question, snapshot, sizeof(*snapshot));
	sha256_add(question, &is_whole, sizeof(is_whole));
}

struct layerfs_id image_choose(struct layerfs_store *store, const struct layerfs_id *image,
			       const id_list *snapshots, const struct read_mode *mode)
{
	struct choice choice = { .answer = snapshots->items[0] };
	struct sha256_stream question;

	if (snapshots->count == 1)
		return choice.answer;
	sha256_begin(&question);
	sha256_add(&question, image, sizeof(*image));
	for (size_t i = 0; i < snapshots->count; i++)
		add_claim(&question, store, &snapshots->items[i]);
	sha256_end(&question, choice.question.bytes);
	if (!recall(&choice, false) && hold_contest(store, image, snapshots, mode, &choice.answer))
		recall(&choice, true);
	return choice.answer;
}

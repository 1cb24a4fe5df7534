#include "fs/tree/listing.h"

#include <xxhash.h>

struct lister {
	listing *names;
	bool may_change;
};

static int add_name(void *context, const char *name, struct layerfs_error *err)
{
	struct lister *lister = context;
	struct listed_name listed = { .position = lister->names->count + 1, .name = strdup(name) };

	if (lister->may_change)
		listed.position = XXH3_64bits(name, strlen(name)) >> 1 | 4; /* past the dots */
	if (listed.name && array_push(lister->names, listed) == 0)
		return 0;
	free(listed.name);
	return error_no_memory(err);
}

static int by_position(const void *a, const void *b)
{
	const struct listed_name *left = a, *right = b;

	return (left->position > right->position) - (left->position < right->position);
}

static void sort_without_repeats(listing *names)
{
	size_t kept = 1;

	qsort(names->items, names->count, sizeof(*names->items), by_position);
	for (size_t i = 1; i < names->count; i++) {
		if (strcmp(names->items[i].name, names->items[kept - 1].name) == 0)
			free(names->items[i].name);
		else
			names->items[kept++] = names->items[i];
	}
	names->count = kept;
}

int listing_read(struct tree *tree, const struct node_key *directory, listing *names,
		 struct layerfs_error *err)
{
	struct lister lister = { .names = names };
	int ret;

	listing_free(names);
	ret = add_name(&lister, ".", err);
	if (ret == 0)
		ret = add_name(&lister, "..", err);
	lister.may_change = (directory->kind >= NODE_TAGS && directory->kind <= NODE_IMAGES) ||
			    directory->kind >= NODE_CLONES;
	if (ret == 0)
		ret = tree_each_name(tree, directory, add_name, &lister, err);
	if (ret == 0)
		sort_without_repeats(names);
	else
		listing_free(names);
	return ret;
}

void listing_free(listing *names)
{
	for (size_t i = 0; i < names->count; i++)
		free(names->items[i].name);
	free(names->items);
	*names = (listing){ 0 };
}

size_t listing_after(const listing *names, uint64_t position)
{
	size_t low = 0, high = names->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (names->items[middle].position <= position)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

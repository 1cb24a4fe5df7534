#include "layers/remote/backends/oci_index.h"

#define MAX_INDEX_DEPTH 8
#define MAX_VISITED_ENTRIES 10000

#if defined(__aarch64__)
#define ARCHITECTURE "arm64"
#else
#define ARCHITECTURE "amd64"
#endif

enum fit {
	FIT_NONE,
	FIT_OTHER_ARCHITECTURE,
	FIT_ANY_ARCHITECTURE,
	FIT_THIS_ARCHITECTURE,
	FIT_PINNED,
};

struct search {
	const struct artifact_query *query;
	struct backoff *backoff;
	size_t visited;

	struct inventory *best;
	enum fit fit;
	struct digest digest, rival; /* of the best, and of another snapshot that fits as well */
};

static enum fit fit_of(const struct index_entry *entry, enum fit of_index)
{
	if (!entry->architecture[0] || strcmp(entry->architecture, "unknown") == 0)
		return of_index;
	return strcmp(entry->architecture, ARCHITECTURE) == 0 ? FIT_THIS_ARCHITECTURE
							      : FIT_OTHER_ARCHITECTURE;
}

static int consider(struct search *search, const struct http_response *manifest, enum fit fit,
		    struct layerfs_error *err)
{
	const byte_list *text = &manifest->body;
	CLEANUP(inventory_free) struct inventory inventory = { 0 };
	int ret = artifact_parse(text->items, text->count, manifest->fields[HTTP_CONTENT_TYPE],
				 &inventory, err);

	if (ret < 0)
		return ret;
	if (search->query->pin && id_equal(&inventory.snapshot, search->query->pin))
		fit = FIT_PINNED;
	if (fit == search->fit && !id_equal(&inventory.snapshot, &search->best->snapshot))
		search->rival = digest_of(text->items, text->count);
	if (fit <= search->fit)
		return 0;
	inventory_free(search->best);
	*search->best = TAKE_VALUE(inventory, (struct inventory){ 0 });
	search->fit = fit;
	search->digest = digest_of(text->items, text->count);
	search->rival = (struct digest){ 0 };
	return 0;
}

static int visit(struct search *search, const char *reference, unsigned depth, enum fit fit,
		 struct layerfs_error *err);

/* An index may list images, and entries that a copy of it has left behind. */
static int visit_entries(struct search *search, const index_entry_list *entries, unsigned depth,
			 enum fit fit, struct layerfs_error *err)
{
	int result = error_set(err, -EMEDIUMTYPE, "the index holds no layerfs snapshot");

	if (depth == MAX_INDEX_DEPTH || (search->visited += entries->count) > MAX_VISITED_ENTRIES)
		return error_set(err, -E2BIG, "the index is nested too deeply, or is too long");
	for (size_t i = 0; i < entries->count && search->fit != FIT_PINNED; i++) {
		const struct index_entry *entry = &entries->items[i];
		struct layerfs_error own = { 0 };
		int ret = visit(search, entry->digest.text, depth + 1, fit_of(entry, fit), &own);

		if (ret < 0 && ret != -EMEDIUMTYPE)
			result = error_set(err, ret, "%s", own.message);
		if (ret < 0 && ret != -EMEDIUMTYPE && ret != -ENOENT && ret != -EPROTONOSUPPORT)
			return ret;
	}
	return search->fit == FIT_NONE ? result : 0;
}

static int visit(struct search *search, const char *reference, unsigned depth, enum fit fit,
		 struct layerfs_error *err)
{
	const struct artifact_query *query = search->query;
	const char *name = depth == 0 ? query->entry_name : NULL;
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(array_freep) index_entry_list entries = { 0 };
	struct remote_object object = { "the manifest", .size = UNKNOWN_SIZE };
	int ret = query->get(query->remote, reference, &response, search->backoff, err);

	if (ret == 0 && digest_parse(reference, &object.digest))
		ret = remote_object_check(&object, response.body.items, response.body.count, err);
	if (ret == 0)
		ret = index_parse(response.body.items, response.body.count, name, &entries, err);
	if (ret == -EMEDIUMTYPE)
		return consider(search, &response, fit, err);
	if (ret == 0 && name && entries.count == 0)
		return error_set(err, -ENOENT, "there is no tag '%s'", name);
	return ret < 0 ? ret : visit_entries(search, &entries, depth, fit, err);
}

int artifact_find(const struct artifact_query *query, struct inventory *inventory,
		  struct backoff *backoff, struct layerfs_error *err)
{
	struct search search = { query, backoff, .best = inventory };
	int ret = visit(&search, query->reference, 0, FIT_ANY_ARCHITECTURE, err);

	if (ret == 0 && search.rival.text[0])
		return error_set(err, -ENOTUNIQ,
				 "the index holds several snapshots; name one, such as @%s or @%s",
				 search.digest.text, search.rival.text);
	return ret;
}

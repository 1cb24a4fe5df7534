#include "layers/records/grant.h"

#include <fcntl.h>
#include <inttypes.h>
#include <xxhash.h>

#include "support/text.h"

#define GRANTEE_FORMAT "only-%016" PRIx64

/* "SNAPSHOT.GRANTEE.HASH". The record holds the tag, which may be too long for its name. */
struct grant_name {
	char text[ID_HEX_DIGITS + 48];
};

static struct grant_name name_of(const struct layerfs_id *snapshot, const struct grant *grant)
{
	struct grant_name name;

	snprintf(name.text, sizeof(name.text), "%s." GRANTEE_FORMAT ".%016" PRIx64,
		 id_hex(snapshot).text, grant->grantee,
		 grant->tag ? (uint64_t)XXH3_64bits(grant->tag, strlen(grant->tag)) : 0);
	return name;
}

int grant_stage(struct staging *staging, const struct layerfs_id *snapshot,
		const struct grant *grant, struct layerfs_error *err)
{
	const char *tag = grant->tag ?: "";

	return staging_put(staging, AREA_SIGNATURES, name_of(snapshot, grant).text, tag,
			   strlen(tag), err);
}

struct search {
	const struct layerfs_store *store;
	uint64_t grantee;
	int (*visit)(void *context, const char *tag, struct layerfs_error *err);
	void *context;
};

static bool is_for(const char *name, uint64_t grantee, struct layerfs_id *snapshot)
{
	char middle[32];

	snprintf(middle, sizeof(middle), "." GRANTEE_FORMAT ".", grantee);
	return store_name_owner(name, snapshot) && string_starts(name + ID_HEX_DIGITS, middle);
}

static int add_snapshot(void *context, const char *name, struct layerfs_error *err)
{
	const struct search *search = context;
	struct layerfs_id id;

	if (is_for(name, search->grantee, &id) && array_push((id_list *)search->context, id) < 0)
		return error_no_memory(err);
	return 0;
}

int grant_list(const struct layerfs_store *store, uint64_t grantee, id_list *snapshots,
	       struct layerfs_error *err)
{
	struct search search = { .grantee = grantee, .context = snapshots };

	return store_each(store, AREA_SIGNATURES, add_snapshot, &search, err);
}

static int visit_tag(void *context, const char *name, struct layerfs_error *err)
{
	const struct search *search = context;
	CLEANUP(freep) char *tag = NULL;
	struct layerfs_id id;
	size_t len;

	if (!is_for(name, search->grantee, &id) ||
	    store_read(search->store, AREA_SIGNATURES, name, MAX_TAG_BYTES, &tag, &len, NULL) < 0)
		return 0;
	return len > 0 ? search->visit(search->context, tag, err) : 0;
}

int grant_each_tag(const struct layerfs_store *store, uint64_t grantee,
		   int (*visit)(void *context, const char *tag, struct layerfs_error *err),
		   void *context, struct layerfs_error *err)
{
	struct search search = { store, grantee, visit, context };

	return store_each(store, AREA_SIGNATURES, visit_tag, &search, err);
}

/* In nanoseconds; 0 if it never was. */
static uint64_t granted_at(const struct layerfs_store *store, const struct layerfs_id *snapshot,
			   const struct grant *grant)
{
	struct stat st;

	if (fstatat(store->area_fds[AREA_SIGNATURES], name_of(snapshot, grant).text, &st,
		    AT_SYMLINK_NOFOLLOW) < 0)
		return 0;
	return (uint64_t)st.st_mtim.tv_sec * 1000000000 + (uint64_t)st.st_mtim.tv_nsec;
}

bool grant_exists(const struct layerfs_store *store, const struct layerfs_id *snapshot,
		  const struct grant *grant)
{
	return granted_at(store, snapshot, grant) > 0;
}

int grant_latest(const struct layerfs_store *store, const struct grant *grant,
		 struct layerfs_id *snapshot, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list granted = { 0 };
	int ret = grant_list(store, grant->grantee, &granted, err);
	uint64_t latest = 0;

	for (size_t i = 0; ret == 0 && i < granted.count; i++) {
		uint64_t time = granted_at(store, &granted.items[i], grant);

		if (time > latest && store_has(store, AREA_SNAPSHOTS, &granted.items[i])) {
			*snapshot = granted.items[i];
			latest = time;
		}
	}
	return ret == 0 && latest == 0 ? error_set(err, -ENOENT, "no tag '%s'", grant->tag) : ret;
}
